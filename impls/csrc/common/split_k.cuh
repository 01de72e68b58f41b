// The split-K reduction within a cluster, through distributed shared memory.
//
// Each CTA owns every kSplitK-th vector of accumulators, and is sent the other CTAs' partial sums of those. It adds
// them in a fixed order, so the result is the same on every run.
#pragma once

#include "fragment.cuh"

namespace gpt2 {

template <class Tile, bool = (Tile::kSplitK > 1)>
struct SplitKReduction {
  static constexpr int kSplitK = Tile::kSplitK;
  static constexpr int kSenders = Tile::kTeamSize * kWarpgroup;
  static constexpr int kOwned = Tile::kThreadRows * Tile::kGroups / kSplitK;
  static_assert(kOwned * kSplitK == Tile::kThreadRows * Tile::kGroups);
  float4 slots[kSplitK - 1][kOwned][2][kSenders];
  ptx::Mbarrier full;
  ptx::Mbarrier empty;  // every CTA of the cluster has read the previous tile's partial sums

  __device__ __forceinline__ void init() {
    full.init(1);
    empty.init(4 * Tile::kTeamSize * kSplitK);
    full.arrive_expect_tx(sizeof(slots));
  }

  // `round` counts this cluster's tiles, and `more` says whether another follows.
  __device__ __forceinline__ void reduce(Accumulator<Tile>& acc, const Fragment<Tile>& fragment, uint32_t round,
                                         bool more) {
    int thread = threadIdx.x - kWarpgroup;
    int rank = fragment.rank;
    // Or the slots' addresses are computed once for all tiles, in registers that the initial values need.
    if constexpr (Tile::kInitOverlapsMainloop) ptx::materialise(thread, rank);
    empty.wait((round ^ 1) & 1);
    acc.for_each_vec([&](int row, int group, float (&v)[8]) {
      if (fragment.owns(row, group)) return;
      const int owner = fragment.vec_index(row, group) % kSplitK;
      auto& slot = slots[rank - (rank > owner)][fragment.vec_index(row, group) / kSplitK];
      ptx::store_to_cta(owner, &slot[0][thread], full, {v[0], v[1], v[2], v[3]});
      ptx::store_to_cta(owner, &slot[1][thread], full, {v[4], v[5], v[6], v[7]});
    });
    full.wait(round & 1);
    acc.for_each_vec([&](int row, int group, float (&v)[8]) {
    // The vectors that this CTA does not own are never stored, so they need no branch around them.
#pragma unroll
      for (auto& sender : slots) {
        const float4 low = sender[fragment.vec_index(row, group) / kSplitK][0][thread];
        const float4 high = sender[fragment.vec_index(row, group) / kSplitK][1][thread];
        v[0] += low.x;
        v[1] += low.y;
        v[2] += low.z;
        v[3] += low.w;
        v[4] += high.x;
        v[5] += high.y;
        v[6] += high.z;
        v[7] += high.w;
      }
    });
    if (more && thread == 0) full.arrive_expect_tx(sizeof(slots));
    __syncwarp();
    if (more && thread % kWarp < kSplitK) empty.arrive_in_cta(thread % kWarp);
  }
};

template <class Tile>
struct SplitKReduction<Tile, false> {
  __device__ __forceinline__ void init() {}
  __device__ __forceinline__ void reduce(Accumulator<Tile>&, const Fragment<Tile>&, uint32_t, bool) {}
};

}  // namespace gpt2
