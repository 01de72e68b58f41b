// Online softmax over wgmma accumulators. A thread has two rows, and shares each with the other lanes of its quad.
#pragma once

#include "../common/math.cuh"

namespace gpt2::hopper {

// Which of a thread's two rows, and which column past the thread's first, accumulator i belongs to.
__device__ __forceinline__ constexpr int line_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Hides the scores from column `visible[line]` of the block on.
template <int kCount>
__device__ __forceinline__ void mask(float (&scores)[kCount], const int (&visible)[2]) {
  const int first_column = threadIdx.x % 4 * 2, limit[2] = {visible[0] - first_column, visible[1] - first_column};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column_of(i) >= limit[line_of(i)]) scores[i] = -INFINITY;
  }
}

struct Softmax {
  float peak[2] = {-INFINITY, -INFINITY};  // the largest score so far, times `scale`
  float total[2] = {};                     // this lane's share of the sum of the weights
  float decay[2];                          // what the last block's new peak did to the weights before it

  // Turns scores into weights, 2^(scale * score - peak). Each row's first block must have a visible key.
  template <int kCount>
  __device__ __forceinline__ void absorb(float (&scores)[kCount], float scale) {
    constexpr int kChains = 4;  // independent running values, two for each row
    float best[kChains], sum[kChains];
#pragma unroll
    for (int i = 0; i < kCount; ++i) best[i % kChains] = i < kChains ? scores[i] : fmaxf(best[i % kChains], scores[i]);
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float raised = fmaxf(peak[line], scale * lane_max<4>(fmaxf(best[2 * line], best[2 * line + 1])));
      decay[line] = fast_exp2(peak[line] - raised);
      peak[line] = raised;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -peak[line_of(i)]));
      sum[i % kChains] = i < kChains ? scores[i] : sum[i % kChains] + scores[i];
    }
#pragma unroll
    for (int line = 0; line < 2; ++line)
      total[line] = fmaf(total[line], decay[line], sum[2 * line] + sum[2 * line + 1]);
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= decay[line_of(i)];
  }
};

}  // namespace gpt2::hopper
