// The split-KV combine: two consumer warpgroups that took alternate key blocks for the same queries merge their results
// through shared memory.
#pragma once

#include "attention_mainloop.cuh"

namespace gpt2::sm90 {

struct SplitKvCombine {
  static constexpr int kBoth = kConsumers * kWarpgroup;
  float4 acc[kHeadDim / 8][kWarpgroup], statistics[kWarpgroup];

  __device__ __forceinline__ void send(const AttentionAccumulator& from) {
    const int thread = threadIdx.x % kWarpgroup;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      acc[i][thread] = {from.acc[4 * i], from.acc[4 * i + 1], from.acc[4 * i + 2], from.acc[4 * i + 3]};
    }
    statistics[thread] = {from.softmax.row_max[0], from.softmax.row_max[1], from.softmax.row_sum[0],
                          from.softmax.row_sum[1]};
    ptx::named_arrive(kCombineFull, kBoth);
    ptx::named_sync(kCombineEmpty, kBoth);
  }

  __device__ __forceinline__ void receive(AttentionAccumulator& into) {
    const int thread = threadIdx.x % kWarpgroup;
    ptx::named_sync(kCombineFull, kBoth);
    const float4 other = statistics[thread];
    const float row_max[2] = {other.x, other.y};
    const float row_sum[2] = {other.z, other.w};
    float mine[2], theirs[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = fmaxf(into.softmax.row_max[row], row_max[row]);
      mine[row] = fast_exp2(into.softmax.row_max[row] - new_max);
      theirs[row] = fast_exp2(row_max[row] - new_max);
      into.softmax.row_sum[row] = into.softmax.row_sum[row] * mine[row] + row_sum[row] * theirs[row];
    }
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      const float4 four = acc[i][thread];
      const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) into.acc[4 * i + j] = into.acc[4 * i + j] * mine[j / 2] + values[j] * theirs[j / 2];
    }
    ptx::named_arrive(kCombineEmpty, kBoth);
  }
};

}  // namespace gpt2::sm90
