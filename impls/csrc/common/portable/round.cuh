// Rounds fp32 values to the 16-bit operands that tensor cores take.
#pragma once

#include "../launch.cuh"
#include "copy.cuh"

namespace gpt2::portable {

constexpr int kRoundThreads = 256;

template <class Out>
__global__ void __launch_bounds__(kRoundThreads) round_values(const float* from, Out* to, int64_t count) {
  const int64_t first = (int64_t(blockIdx.x) * kRoundThreads + threadIdx.x) * Vec8<Out>::kSize;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (first >= count) return;
  float values[Vec8<Out>::kSize];
  load(from + first, values);
  store(to + first, values);
}

// `count` is a multiple of 8.
template <class Out>
cudaError_t round_all(const float* from, Out* to, int64_t count, cudaStream_t stream) {
  if (count % Vec8<Out>::kSize) return cudaErrorInvalidValue;
  const Launch how = {unsigned(ceil_div(count, kRoundThreads * Vec8<Out>::kSize)), kRoundThreads, stream};
  return count ? launch<round_values<Out>>(how, from, to, count) : cudaSuccess;
}

}  // namespace gpt2::portable
