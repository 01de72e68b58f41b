// Epilogue arithmetic that is independent of the accumulators' layout: GELU, and a LayerNorm folded into a GEMM.
//
// Folding uses LN(x) W + b = (x W' - mean * colsum(W')) / sigma + b', where W' = gamma * W and b' = beta W + b. So the
// GEMM reads x as it is, and the epilogue needs only each row's mean and standard deviation.
#pragma once

#include "math.cuh"

namespace gpt2 {

template <bool kGelu>
__device__ __forceinline__ void activate(float (&values)[8]) {
  if constexpr (kGelu) {
#pragma unroll
    for (float& value : values) value = gelu(value);
  }
}

template <bool kGelu>
__device__ __forceinline__ float2 activated(float2 pair) {
  return kGelu ? float2{gelu(pair.x), gelu(pair.y)} : pair;
}

__device__ __forceinline__ void multiply(float (&values)[8], float factor) {
#pragma unroll
  for (float& value : values) value *= factor;
}

// The sum and the sum of squares of part of a row.
struct alignas(8) Moments {
  float sum, squares;

  __device__ __forceinline__ void add(float value) {
    sum += value;
    squares = fmaf(value, value, squares);
  }

  __device__ __forceinline__ void add(const float (&values)[8]) {
#pragma unroll
    for (float value : values) add(value);
  }

  __device__ __forceinline__ void add(Moments other) {
    sum += other.sum;
    squares += other.squares;
  }

  template <int kLanes>
  __device__ __forceinline__ Moments across_lanes() const {
    return {lane_sum<kLanes>(sum), lane_sum<kLanes>(squares)};
  }
};

// One row's mean, standard deviation and the reciprocal of that.
struct RowNorm {
  float mean, sigma, rstd;

  // From kLanes neighbouring lanes, each of which holds the moments of part of the row.
  template <int kLanes>
  __device__ __forceinline__ static RowNorm from_lanes(Moments partial, int width, float eps) {
    const Moments total = partial.across_lanes<kLanes>();
    return from_total(total, __fdividef(1, width), eps);
  }

  __device__ __forceinline__ static RowNorm from_total(Moments total, float inverse_width, float eps) {
    // Below kFlat times the squared mean, the variance is rounding noise, and so is x W' - mean * colsum. Such a row
    // counts as constant and must normalise to zero, which a huge sigma achieves.
    constexpr float kFlat = 0x1p-19f, kHugeVariance = 0x1p80f;
    const float mean = total.sum * inverse_width;
    const float variance = total.squares * inverse_width - mean * mean;
    const float padded = variance <= kFlat * mean * mean ? kHugeVariance : variance + eps;
    const float rstd = rsqrtf(padded);
    return {mean, padded * rstd, rstd};
  }

  // One output of LN(x) W + b, from its accumulator x W', its column's sum of W' and its folded bias.
  __device__ __forceinline__ float apply(float acc, float column_sum, float bias) const {
    return fmaf(fmaf(-mean, column_sum, acc), rstd, bias);
  }
};

}  // namespace gpt2
