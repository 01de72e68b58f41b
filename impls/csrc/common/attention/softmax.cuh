// Online softmax over accumulators in the layout of fragment.cuh. A thread has two rows, and shares each with the other
// lanes of its quad.
#pragma once

#include "../math.cuh"

namespace gpt2 {

// Which of a thread's two rows, and which column past the thread's first, accumulator i belongs to.
__device__ __forceinline__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Masks the scores from column `visible[row]` of the block on.
template <int kCount>
__device__ __forceinline__ void mask(float (&scores)[kCount], const int (&visible)[2]) {
  const int first_column = threadIdx.x % 4 * 2;
  const int limit[2] = {visible[0] - first_column, visible[1] - first_column};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column_of(i) >= limit[row_of(i)]) scores[i] = -INFINITY;
  }
}

// Masks the scores outside the block's columns from `first` up to `end`.
template <int kCount>
__device__ __forceinline__ void mask_outside(float (&scores)[kCount], int first, int end) {
  const int first_column = threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column_of(i) < first - first_column || column_of(i) >= end - first_column) scores[i] = -INFINITY;
  }
}

// Online softmax with lazy rescaling, where p = 2^(scale * score - row_max). Any value of row_max gives the same
// softmax while no p overflows. So a row keeps the maximum of its first block, and updates it only when a block's sum
// of p passes a threshold. That spares most blocks both the maximum and the rescaling of the accumulators.
struct LazySoftmax {
  static_assert(kIsBf16OrFp16<Operand>, "The threshold must lie within the range of the type that P is rounded to.");
  static constexpr float kRescaleThreshold = std::is_same_v<Operand, __half> ? 0x1p15f : 0x1p30f;
  float row_max[2] = {-INFINITY, -INFINITY};  // may be stale. A KV split with no block keeps -inf
  float row_sum[2] = {};                      // of p, over this lane's columns
  float block_sum[2];                         // the same for the latest block alone

  // For a row's first block. It must have a visible key, unless `allow_empty` follows.
  template <int kCount>
  __device__ __forceinline__ void start(const float (&scores)[kCount], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) row_max[row] = scale * max_of_row(scores, row);
  }

  // Lets a row see no key at all. Its sum is then zero.
  __device__ __forceinline__ void allow_empty() {
#pragma unroll
    for (float& each : row_max) each = fmaxf(each, kEmptyMax);
  }

  // Computes p, rounded and packed in pairs, and block_sum.
  template <int kCount>
  __device__ __forceinline__ void exponentiate(const float (&scores)[kCount], float scale, uint32_t (&p)[kCount / 2]) {
    float partial[4];  // two independent sums for each row
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        pair[j] = fast_exp2(fmaf(scores[i + j], scale, -row_max[row_of(i)]));
        partial[(i + j) % 4] = i < 4 ? pair[j] : partial[(i + j) % 4] + pair[j];
      }
      p[i / 2] = pack_pair<Operand>(pair[0], pair[1]);
    }
    block_sum[0] = partial[0] + partial[1];
    block_sum[1] = partial[2] + partial[3];
  }

  // Whether the block needs `rescale`, and then `exponentiate` again. The same across the warp.
  __device__ __forceinline__ bool overflowed() const {
    return __any_sync(kAllLanes, fmaxf(block_sum[0], block_sum[1]) > kRescaleThreshold);
  }

  // Updates row_max in the rows that overflowed. No other row changes by a bit, so none depends on its neighbours.
  template <int kCount, int kAccumulators>
  __device__ __forceinline__ void rescale(const float (&scores)[kCount], float scale, float (&acc)[kAccumulators]) {
    float correction[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float block_max = scale * max_of_row(scores, row);
      const float new_max = lane_max<4>(block_sum[row]) > kRescaleThreshold ? block_max : row_max[row];
      correction[row] = fast_exp2(row_max[row] - new_max);
      row_max[row] = new_max;
      row_sum[row] *= correction[row];
    }
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) acc[i] *= correction[row_of(i)];
  }

  __device__ __forceinline__ void add_block_sum() {
    row_sum[0] += block_sum[0];
    row_sum[1] += block_sum[1];
  }

 private:
  template <int kCount>
  __device__ __forceinline__ static float max_of_row(const float (&scores)[kCount], int row) {
    float best[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
    for (int i = 4 + 2 * row; i < kCount; i += 4) {
      best[0] = fmaxf(best[0], scores[i]);
      best[1] = fmaxf(best[1], scores[i + 1]);
    }
    return lane_max<4>(fmaxf(best[0], best[1]));
  }
};

}  // namespace gpt2
