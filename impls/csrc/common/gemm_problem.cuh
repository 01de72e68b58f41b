// A GEMM on packed weights, as the persistent TMA kernels take it.
#pragma once

#include "../ptx/tma.cuh"
#include "launch.cuh"

namespace gpt2 {

// A linear layer in one buffer: the (out, in) matrix, then in fp32 the bias and each output column's sum of weights.
struct PackedLinear {
  void* data;
  int in, out;

  __host__ __device__ Operand* weight() const { return static_cast<Operand*>(data); }
  __host__ __device__ float* bias() const { return reinterpret_cast<float*>(weight() + size_t(in) * out); }
  __host__ __device__ float* column_sums() const { return bias() + out; }
  size_t bytes() const { return (in * sizeof(Operand) + 2 * sizeof(float)) * out; }

  // The layer that is stored right behind this one and takes its output back to the input's width.
  PackedLinear next_layer() const { return {static_cast<char*>(data) + bytes(), out, in}; }
};

struct GemmProblem {
  const Operand* x;
  int rows;
  PackedLinear layer;
  int sms = sm_count();
  bool reversed = false;                            // takes the last rows first
  ptx::Eviction eviction = ptx::Eviction::kNormal;  // L2's policy for x
};

}  // namespace gpt2
