// Online softmax over wgmma accumulators. A thread has two rows, and shares each with the other lanes of its quad.
#pragma once

#include "../common/math.cuh"

namespace gpt2::sm90 {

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

// A weight is 2^(scale * score - reference). Any reference gives the same softmax while no weight overflows, so a row
// keeps the largest score of its first block, and looks for a larger one only when a block's weights show the need.
// That spares most blocks their maximum and the rescaling of the sums.
struct Softmax {
  static constexpr float kLargestSum = std::is_same_v<Operand, __half> ? 0x1p15f : 0x1p30f;
  float reference[2] = {-INFINITY, -INFINITY};  // as a warpgroup with no block to take hands it over
  float total[2] = {};                          // this lane's share of the sum of the weights
  float added[2];                               // and of the last block's

  // For a row's first block, which must have a visible key.
  template <int kCount>
  __device__ __forceinline__ void start(const float (&scores)[kCount], float scale) {
#pragma unroll
    for (int line = 0; line < 2; ++line) reference[line] = scale * largest(scores, line);
  }

  // Gives the weights, rounded and in pairs.
  template <int kCount>
  __device__ __forceinline__ void weigh(const float (&scores)[kCount], float scale, uint32_t (&weights)[kCount / 2]) {
    float sums[4];  // two independent ones for each row
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        pair[j] = fast_exp2(fmaf(scores[i + j], scale, -reference[line_of(i)]));
        sums[(i + j) % 4] = i < 4 ? pair[j] : sums[(i + j) % 4] + pair[j];
      }
      weights[i / 2] = pack_pair<Operand>(pair[0], pair[1]);
    }
    added[0] = sums[0] + sums[1], added[1] = sums[2] + sums[3];
  }

  // Whether the block must be weighed again, after `raise`. The same across the warp.
  __device__ __forceinline__ bool overflowed() const {
    return __any_sync(kAllLanes, fmaxf(added[0], added[1]) > kLargestSum);
  }

  // Moves the reference of the rows that overflowed. No other row changes by a bit, so none depends on its neighbours.
  template <int kCount, int kSums>
  __device__ __forceinline__ void raise(const float (&scores)[kCount], float scale, float (&sums)[kSums]) {
    float decay[2];
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float peak = scale * largest(scores, line);
      const float raised = lane_max<4>(added[line]) > kLargestSum ? peak : reference[line];
      decay[line] = fast_exp2(reference[line] - raised);
      reference[line] = raised, total[line] *= decay[line];
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= decay[line_of(i)];
  }

  __device__ __forceinline__ void accept() { total[0] += added[0], total[1] += added[1]; }

 private:
  template <int kCount>
  __device__ __forceinline__ static float largest(const float (&scores)[kCount], int line) {
    float best[2] = {scores[2 * line], scores[2 * line + 1]};
#pragma unroll
    for (int i = 4 + 2 * line; i < kCount; i += 4)
      best[0] = fmaxf(best[0], scores[i]), best[1] = fmaxf(best[1], scores[i + 1]);
    return lane_max<4>(fmaxf(best[0], best[1]));
  }
};

}  // namespace gpt2::sm90
