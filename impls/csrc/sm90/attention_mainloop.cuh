// Flash attention's main loop at head size 64: 64 queries a warpgroup, against blocks of 128 keys.
//
// A pipeline stage holds one block's keys, then its values. Blocks run from the last to the first, so only a
// warpgroup's first can need the causal mask. At this head size the exponentials take as long as the wgmmas, so the two
// overlap: one warpgroup's softmax runs while the tensor cores work for the other.
#pragma once

#include "../common/pipeline.cuh"
#include "attention_keys.cuh"
#include "wgmma.cuh"

namespace gpt2::sm90 {

constexpr int kQueryBytes = kWgmmaM * kBoxRowBytes;

// In a cluster of two, one CTA fetches the keys for both and the other the values.
template <int kMulticast, class Pipeline, class Keys>
__device__ __forceinline__ void load_keys(Pipeline& pipeline, typename Pipeline::State& state, const Keys& keys,
                                          const typename Keys::Blocks& blocks, QueryTile tile, int multicast_rank) {
#pragma unroll 1
  for (int block = blocks.last; block >= 0; --block) {
    const auto [maps, row] = keys.place(blocks, block);
    ptx::Mbarrier& full = pipeline.producer_acquire(state, 2 * kKeyBytes);
    if (multicast_rank == 0) {
      ptx::tma_load_head<kMulticast>(pipeline.address(state), full, maps.k, tile.batch, tile.head, row);
    }
    if (multicast_rank == kMulticast - 1) {
      ptx::tma_load_head<kMulticast>(pipeline.address(state) + kKeyBytes, full, maps.v, tile.batch, tile.head, row);
    }
    state.advance();
  }
}

// Ping-pong scheduling: two warpgroups on the same keys take turns at the softmax. Left alone they would run in
// lockstep, and the tensor cores would idle while both compete for the exponential units.
struct SoftmaxPingPong {
  static constexpr int kBoth = kConsumers * kWarpgroup;

  __device__ __forceinline__ static int consumer() { return threadIdx.x / kWarpgroup - 1; }
  __device__ __forceinline__ static void wait_turn() { ptx::named_sync(kSoftmaxTurn0 + consumer(), kBoth); }
  __device__ __forceinline__ static void pass_turn() { ptx::named_arrive(kSoftmaxTurn1 - consumer(), kBoth); }
};

// One warpgroup's running output and softmax, for 64 queries. A thread has two rows.
struct AttentionAccumulator {
  float acc[kHeadDim / 2] = {};
  LazySoftmax softmax;

  // Accumulates key blocks `block`, `block - kStride` and so on down, which lie kStride stages apart from `state` on.
  template <int kStride, int kMulticast, class Pipeline, class Blocks>
  __device__ __forceinline__ void mainloop(Pipeline& pipeline, typename Pipeline::State state, uint32_t queries,
                                           const AttentionParams& params, QueryTile tile, const Blocks& blocks,
                                           int block) {
    float scores[kKeyBlock / 2];
    uint32_t p[kKeyBlock / 4];
    const auto issue_qk = [&](uint32_t keys) {
      wgmma_fence();
      wgmma<false>(scores, SmemDescriptor(queries), SmemDescriptor(keys));
#pragma unroll
      for (int k = kKMajorStep; k < kBoxRowBytes; k += kKMajorStep) {
        wgmma(scores, SmemDescriptor(queries, k), SmemDescriptor(keys, k));
      }
      wgmma_commit();
    };
    const auto issue_pv = [&](uint32_t keys) {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kKeyBlock / kWgmmaK; ++step) {
        wgmma_from_registers(acc, &p[4 * step], SmemDescriptor(keys, kKeyBytes + step * kMnMajorStep));
      }
      wgmma_commit();
    };
    const auto exponentiate = [&] {
      if constexpr (kStride == 1) {
        SoftmaxPingPong::wait_turn();
        ptx::fence_operand(scores);
      }
      softmax.exponentiate(scores, params.scale, p);
      ptx::fence_operand(p);
      ptx::fence_operand(softmax.block_sum);
      // The wait returns at once, but its branch stops ptxas from passing the turn before the exponentials.
      if constexpr (kStride == 1) {
        pipeline.consumer_wait(state);
        SoftmaxPingPong::pass_turn();
      }
    };

    pipeline.consumer_wait(state);
    issue_qk(pipeline.address(state));
    wgmma_wait<0>();
    ptx::fence_operand(scores);
    blocks.mask_first(scores, params, tile, block, pipeline.address(state) + kKeyBytes);
    softmax.start(scores, params.scale);
    if constexpr (Blocks::kMayBeEmpty) softmax.allow_empty();
    exponentiate();
    softmax.add_block_sum();
    ptx::fence_operand(acc);

#pragma unroll 1
    for (block -= kStride; block >= 0; block -= kStride) {
      const auto previous = state;
#pragma unroll
      for (int i = 0; i < kStride; ++i) state.advance();
      pipeline.consumer_wait(state);
      issue_qk(pipeline.address(state));
      issue_pv(pipeline.address(previous));
      wgmma_wait<0>();
      ptx::fence_operand(scores);
      ptx::fence_operand(acc);
      ptx::fence_operand(p);
      pipeline.template consumer_release<kMulticast>(previous);
      blocks.mask_later(scores, block, pipeline.address(state) + kKeyBytes);
      exponentiate();
      if (__builtin_expect(softmax.overflowed(), 0)) {
        ptx::fence_operand(scores);
        softmax.rescale(scores, params.scale, acc);
        softmax.exponentiate(scores, params.scale, p);
      }
      softmax.add_block_sum();
      ptx::fence_operand(acc);
      ptx::fence_operand(p);
    }
    issue_pv(pipeline.address(state));
    wgmma_wait<0>();
    ptx::fence_operand(acc);
    ptx::fence_operand(p);
    pipeline.template consumer_release<kMulticast>(state);
  }

  template <class Blocks>
  __device__ __forceinline__ void store(const AttentionParams& params, QueryTile tile, const Blocks& blocks) const {
    const int quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float inverse = blocks.inverse_of(lane_sum<4>(softmax.row_sum[row]));
      const int query = tile.query(row);
      Operand* out = params.out + ((int64_t(tile.batch) * params.seq + query) * params.heads + tile.head) * kHeadDim;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vec8<Operand> vec;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = 16 * half + 4 * j + 2 * row;
          vec.words[j] = pack_pair<Operand>(acc[i] * inverse, acc[i + 1] * inverse);
        }
        transpose_in_quad(vec.words);
        if (query < params.seq) reinterpret_cast<Vec8<Operand>*>(out)[4 * half + quad_lane] = vec;
      }
    }
  }

  // Word j of lane l becomes word l of lane j, which leaves each lane with eight neighbouring columns.
  __device__ __forceinline__ static void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = threadIdx.x & bit;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if (low & bit) continue;
        const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
        words[low] = upper ? received : words[low];
        words[low + bit] = upper ? words[low + bit] : received;
      }
    }
  }
};

}  // namespace gpt2::sm90
