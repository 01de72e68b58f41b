// Flash attention's main loop: 64 queries a warpgroup, against blocks of 128 keys.
//
// Blocks run from the last to the first, so only a warpgroup's first can need the causal mask. At head size 64 the
// exponentials take as long as the wgmmas, so the two overlap: one warpgroup's softmax runs while the tensor cores work
// for the other.
#pragma once

#include "../common/attention/problem.cuh"
#include "named_barriers.cuh"
#include "wgmma.cuh"

namespace gpt2::sm90 {

constexpr int kQueryBytes = kWgmmaM * kBoxRowBytes;  // of one slice

// A warpgroup has 64 queries to itself. Two that are on the same block both clear its invalid values.
struct ConsumerLayout {
  static constexpr int kWarpStride = 16, kBlockThreads = kWarpgroup;

  __device__ __forceinline__ static void values_cleared() {
    ptx::named_sync(kValuesCleared0 + threadIdx.x / kWarpgroup - 1, kWarpgroup);
  }
};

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
      for (int step = 1; step < kHeadDim / kWgmmaK; ++step) {
        const int k = feature_offset(step * kWgmmaK);
        wgmma(scores, SmemDescriptor(queries, k), SmemDescriptor(keys, k));
      }
      wgmma_commit();
    };
    const auto issue_pv = [&](uint32_t keys) {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kKeyBlock / kWgmmaK; ++step) {
#pragma unroll
        for (int slice = 0; slice < kHeadSlices; ++slice) {
          wgmma_from_registers(acc + slice * kSliceDim / 2, &p[4 * step],
                               SmemDescriptor(keys, kKeyBytes + slice * kSliceBytes + step * kMnMajorStep));
        }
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
    blocks.template mask_first<ConsumerLayout>(scores, params, tile, block, pipeline.address(state) + kKeyBytes);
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
      blocks.template mask_later<ConsumerLayout>(scores, block, pipeline.address(state) + kKeyBytes);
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
};

}  // namespace gpt2::sm90
