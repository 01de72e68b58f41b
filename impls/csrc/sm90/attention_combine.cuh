// The split-KV combine: two consumer warpgroups that took alternate key blocks for the same queries merge their results
// through shared memory.
#pragma once

#include "attention_mainloop.cuh"

namespace gpt2::sm90 {

struct Handover {
  static constexpr int kBoth = kConsumers * kWarpgroup;
  float4 sums[kHeadDim / 8][kWarpgroup], statistics[kWarpgroup];

  __device__ __forceinline__ void give(const Attender& from) {
    const int thread = threadIdx.x % kWarpgroup;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      sums[i][thread] = {from.sums[4 * i], from.sums[4 * i + 1], from.sums[4 * i + 2], from.sums[4 * i + 3]};
    }
    statistics[thread] = {from.softmax.reference[0], from.softmax.reference[1], from.softmax.total[0],
                          from.softmax.total[1]};
    ptx::named_arrive(kCombineFull, kBoth);
    ptx::named_sync(kCombineEmpty, kBoth);
  }

  __device__ __forceinline__ void take(Attender& into) {
    const int thread = threadIdx.x % kWarpgroup;
    ptx::named_sync(kCombineFull, kBoth);
    const float4 other = statistics[thread];
    const float reference[2] = {other.x, other.y}, total[2] = {other.z, other.w};
    float mine[2], theirs[2];
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float joint = fmaxf(into.softmax.reference[line], reference[line]);
      mine[line] = fast_exp2(into.softmax.reference[line] - joint), theirs[line] = fast_exp2(reference[line] - joint);
      into.softmax.total[line] = into.softmax.total[line] * mine[line] + total[line] * theirs[line];
    }
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      const float4 four = sums[i][thread];
      const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) into.sums[4 * i + j] = into.sums[4 * i + j] * mine[j / 2] + values[j] * theirs[j / 2];
    }
    ptx::named_arrive(kCombineEmpty, kBoth);
  }
};

}  // namespace gpt2::sm90
