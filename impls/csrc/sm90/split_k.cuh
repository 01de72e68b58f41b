// Where the CTAs of a cluster meet when they split one tile's sum.
//
// Each finishes every kSplit-th octet, and is sent the others' share of those. It adds them in a fixed order, so the
// result is the same on every run.
#pragma once

#include "fragment.cuh"

namespace gpt2::sm90 {

template <class Tile, bool = (Tile::kSplit > 1)>
struct Inbox {
  static constexpr int kSplit = Tile::kSplit, kSenders = Tile::kTeam * kWarpgroup;
  static constexpr int kOwned = Tile::kLines * Tile::kGroups / kSplit;
  static_assert(kOwned * kSplit == Tile::kLines * Tile::kGroups);
  float4 slots[kSplit - 1][kOwned][2][kSenders];
  ptx::Barrier landed;
  ptx::Barrier emptied;  // every CTA of the cluster has read the last tile's octets

  __device__ __forceinline__ void init() {
    landed.init(1), emptied.init(4 * Tile::kTeam * kSplit), landed.arrive_expecting(sizeof(slots));
  }

  // `round` counts this cluster's tiles, and `more` says whether another follows.
  __device__ __forceinline__ void exchange(Accumulators<Tile>& sums, const Place<Tile>& place, uint32_t round,
                                           bool more) {
    const int thread = threadIdx.x - kWarpgroup, rank = place.rank;
    emptied.wait((round ^ 1) & 1);
    sums.for_each_octet([&](int line, int group, float (&v)[8]) {
      if (place.owns(line, group)) return;
      const int owner = place.number(line, group) % kSplit;
      auto& slot = slots[rank - (rank > owner)][place.number(line, group) / kSplit];
      ptx::send_to_cta(owner, &slot[0][thread], landed, {v[0], v[1], v[2], v[3]});
      ptx::send_to_cta(owner, &slot[1][thread], landed, {v[4], v[5], v[6], v[7]});
    });
    landed.wait(round & 1);
    sums.for_each_octet([&](int line, int group, float (&v)[8]) {
    // The octets that are not this CTA's are never stored, so they need no branch around them.
#pragma unroll
      for (auto& sender : slots) {
        const float4 low = sender[place.number(line, group) / kSplit][0][thread],
                     high = sender[place.number(line, group) / kSplit][1][thread];
        v[0] += low.x, v[1] += low.y, v[2] += low.z, v[3] += low.w;
        v[4] += high.x, v[5] += high.y, v[6] += high.z, v[7] += high.w;
      }
    });
    if (more && thread == 0) landed.arrive_expecting(sizeof(slots));
    __syncwarp();
    if (more && thread % kWarp < kSplit) emptied.arrive_in_cta(thread % kWarp);
  }
};

template <class Tile>
struct Inbox<Tile, false> {
  __device__ __forceinline__ void init() {}
  __device__ __forceinline__ void exchange(Accumulators<Tile>&, const Place<Tile>&, uint32_t, bool) {}
};

}  // namespace gpt2::sm90
