// What the persistent attention kernels share: their arguments, the order of their tiles, and the loads of a tile's
// keys.
//
// A tile is 128 queries of one head, which the kCluster CTAs of a cluster divide among them. A pipeline stage holds one
// block's keys, then its values.
#pragma once

#include <algorithm>

#include "../cta.cuh"
#include "../pipeline.cuh"
#include "keys.cuh"

namespace gpt2 {

constexpr int kQueryStages = 2 / kHeadSlices;  // at head size 128, a second would cost the keys their third

template <int kCluster, class Keys>
struct AttentionProblem : WarpSpecialised {
  static_assert(kCluster == 1 || (kCluster == 2 && kHeadSlices == 1), "cluster must be 1, or 2 at head size 64");
  Keys keys;
  AttentionParams params;
  int group_size;  // how many (batch, head) sequences are scheduled together
  int group_count;

  cudaError_t describe(const typename Keys::Args& given) {
    const AttentionArgs& args = Keys::attention_of(given);
    if (args.head_dim != kHeadDim || !(args.scale > 0)) return cudaErrorInvalidValue;
    params = {{},
              reinterpret_cast<LinearOperand*>(args.out),
              int(args.batch),
              int(args.seq),
              int(args.heads),
              args.causal != 0,
              args.scale * kLog2e,
              static_cast<const float*>(args.call.packed)};
    // Where L2 cannot hold all the keys and values, the card takes a group of sequences at a time. A group size that
    // divides the SM count keeps the load even.
    constexpr int64_t kCachedKeys = (1 << 18) * kKvGroup / kHeadSlices;
    constexpr int64_t kLong = 1400;
    const int sequences = args.batch * args.heads;
    group_size = sequences * args.seq > kCachedKeys ? std::max(sm_count() / (args.seq > kLong ? 4 : 2), 1) : sequences;
    group_count = std::max(sequences / group_size, 1);
    GPT2_TRY(heads_map(params.q, args, args.q, args.heads, args.seq, kKeyBlock / kCluster));
    return keys.describe(given);
  }

  int ctas() const { return params.batch * params.heads * ceil_div(params.seq, kKeyBlock) * kCluster; }

  __device__ __forceinline__ void prefetch_maps() const {
    ptx::prefetch_tensor_map(params.q);
    keys.prefetch_maps();
  }

  // Calls visit(tile, rank) with this CTA's share of each of its tiles. A group's tiles are scheduled longest first, in
  // a zigzag over the workers, which balances causal work without an atomic counter.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(WorkerId worker, Visit visit) const {
    const unsigned sequences = params.batch * params.heads;
    const unsigned tiles_per_sequence = ceil_div(params.seq, kKeyBlock);
    // With under two rounds, the last CTAs to start get the lightest work: the shortest tiles that have no second.
    if (const int seconds = sequences * tiles_per_sequence - worker.count; seconds > 0 && seconds < worker.count) {
      worker.index += worker.index < seconds ? worker.count - seconds : -seconds;
    }
#pragma unroll 1
    for (unsigned round = 0;; ++round) {
      const unsigned index = round * worker.count + (round % 2 ? worker.count - 1 - worker.index : worker.index);
      if (index >= sequences * tiles_per_sequence) return;
      const unsigned top =
          group_count > 1 ? min(index / (group_size * tiles_per_sequence), group_count - 1) * group_size : 0;
      // The last group takes the remainder.
      const unsigned height = top + 2 * group_size > sequences ? sequences - top : group_size;
      const unsigned within = index - top * tiles_per_sequence;
      const unsigned sequence = top + within % height;
      const int row = (tiles_per_sequence - 1 - within / height) * kKeyBlock + worker.rank * (kKeyBlock / 2);
      visit(QueryTile{int(sequence / params.heads), int(sequence % params.heads), row}, worker.rank);
    }
  }

  // While the previous kernel still runs, the spare warps prefetch a cache. Then they append the new tokens to it.
  template <int kSpareThreads>
  __device__ __forceinline__ void assist(int thread) const {
    if constexpr (Keys::kMayHaveCache) {
      if (!keys.source.past) return;
      const WorkerId worker = PdlDependency{}.worker_id<kCluster>();
      const int kv_heads = kv_head_of(params.heads);
      if (thread == 0 && worker.index < params.batch * kv_heads) {
        keys.prefetch_cache(worker.index / kv_heads, worker.index % kv_heads, worker.rank);
      }
      for_each_tile(worker, [&](QueryTile tile, int) {
        keys.template append<kSpareThreads>(tile, kKeyBlock / kCluster, thread);
      });
    }
  }
};

template <class Kernel, class Op, class Args>
cudaError_t launch_attention_op(const Args& args) {
  Op op;
  GPT2_TRY(op.describe(args));
  return launch_persistent<Kernel>(op, sm_count(), op.keys.attention_of(args).call.stream);
}

// In a cluster of two, one CTA fetches the keys for both and the other the values.
template <int kMulticast, class Pipeline, class Keys>
__device__ __forceinline__ void load_keys(Pipeline& pipeline, typename Pipeline::State& state, const Keys& keys,
                                          const typename Keys::Blocks& blocks, QueryTile tile, int multicast_rank) {
#pragma unroll 1
  for (int block = blocks.last; block >= 0; --block) {
    const auto [maps, row] = keys.place(blocks, block);
    ptx::Mbarrier& full = pipeline.producer_acquire(state, 2 * kKeyBytes);
    if (multicast_rank == 0) {
      load_head<kMulticast>(pipeline.address(state), full, maps.k, tile.batch, kv_head_of(tile.head), row);
    }
    if (multicast_rank == kMulticast - 1) {
      load_head<kMulticast>(pipeline.address(state) + kKeyBytes, full, maps.v, tile.batch, kv_head_of(tile.head), row);
    }
    state.advance();
  }
}

}  // namespace gpt2
