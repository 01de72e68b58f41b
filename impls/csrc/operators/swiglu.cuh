// out = SiLU(gate) · up, a vector a thread.
#pragma once

#include "args.h"
#include "rows.cuh"

namespace gpt2::operators {

constexpr int kSwigluThreads = 256;

template <bool kAligned>
__global__ void __launch_bounds__(kSwigluThreads) swiglu(const SwigluArgs args) {
  const unsigned vec = blockIdx.x * kSwigluThreads + threadIdx.x, row_vecs = ceil_div(args.inner, kVecSize);
  const int64_t row = vec / row_vecs, column = vec % row_vecs * kVecSize;
  const int left = row < args.rows ? args.inner - column : 0;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const Vec gate = load<kAligned>(left, args.gate + row * args.gate_stride + column);
  const Vec up = load<kAligned>(left, args.up + row * args.up_stride + column);
  float values[kVecSize], ups[kVecSize];
  gate.unpack(values);
  up.unpack(ups);
#pragma unroll
  for (int j = 0; j < kVecSize; ++j) values[j] = gpt2::swiglu(values[j], ups[j]);
  store<kAligned>(left, args.out + row * args.inner + column, Vec::pack(values));
}

template <bool kAligned>
cudaError_t run(const SwigluArgs& args) {
  const int64_t vecs = args.rows * ceil_div(args.inner, kVecSize);
  if (vecs > INT_MAX) return cudaErrorInvalidValue;
  const unsigned ctas = ceil_div(vecs, kSwigluThreads);
  return launch<swiglu<kAligned>>({ctas, kSwigluThreads, args.call.stream}, args);
}

}  // namespace gpt2::operators
