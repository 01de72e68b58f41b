// A GEMM on packed weights, as the persistent TMA kernels take it.
#pragma once

#include "../int4/format.cuh"
#include "../ptx/tma.cuh"
#include "launch.cuh"

namespace gpt2 {

using int4_weights::kStripColumns;  // in every format, a strip of that many columns lies in one piece

// A linear layer in one buffer: the (out, in) matrix, then in fp32 the bias and each output column's sum of weights.
// With FP8 weights, their scale stands in the sums' place. Four-bit ones are followed by a folded norm's weight.
struct PackedLinear {
  void* data;
  int in, out;

  __host__ __device__ LinearOperand* weight() const { return static_cast<LinearOperand*>(data); }
  __host__ __device__ size_t strip_bytes() const {
    return GPT2_INT4_WEIGHTS ? int4_weights::strip_bytes(in) : size_t(in) * kStripColumns * sizeof(LinearOperand);
  }
  __host__ __device__ unsigned char* strip(int index) const {
    return static_cast<unsigned char*>(data) + index * strip_bytes();
  }
  __host__ __device__ size_t weight_bytes() const {
    return GPT2_INT4_WEIGHTS ? out / kStripColumns * strip_bytes() : size_t(in) * out * sizeof(LinearOperand);
  }
  __host__ __device__ float* bias() const {
    return reinterpret_cast<float*>(static_cast<char*>(data) + weight_bytes());
  }
  __host__ __device__ float* column_sums() const { return bias() + out; }
  __host__ __device__ float* scale() const { return column_sums(); }
  __host__ __device__ Operand* gamma() const { return reinterpret_cast<Operand*>(column_sums() + out); }
  __host__ __device__ unsigned vector_bytes() const {
    return 2 * sizeof(float) * out + GPT2_INT4_WEIGHTS * sizeof(Operand) * round_up(in, int4_weights::kGroup);
  }
  size_t bytes() const { return weight_bytes() + vector_bytes(); }

  // Called by one thread of each CTA. An epilogue that reads the vectors late then finds them in L2.
  __device__ __forceinline__ void prefetch_vectors() const {
    if (blockIdx.x + blockIdx.y == 0) ptx::prefetch_to_l2(bias(), vector_bytes());
  }

  // Whether it pays for the kernel before this layer's GEMM to bring all the weights to L2. With few `rows` that kernel
  // ends too soon, and the prefetch would hold up the GEMM's activations.
  __host__ __device__ bool suits_prefetch(int rows) const {
    constexpr int kFewestRows = 256, kMostBytes = 6 << 20;
    return rows >= kFewestRows && weight_bytes() <= kMostBytes;
  }

  // Called by one thread of each CTA of that kernel.
  __device__ __forceinline__ void prefetch_weights(int rows) const {
    if (!data || !suits_prefetch(rows)) return;
    const unsigned share = unsigned(weight_bytes()) / gridDim.x / 16 * 16;
    if (share) ptx::prefetch_to_l2(static_cast<const char*>(data) + blockIdx.x * share, share);
  }

  // The layer that is stored right behind this one and takes its output back to the input's width.
  PackedLinear next_layer() const { return {static_cast<char*>(data) + bytes(), out, in}; }
};

struct GemmProblem {
  const LinearOperand* x;
  int rows;
  PackedLinear layer;
  PackedLinear next = {};  // the one that runs after it, if that is known
  int sms = sm_count();
  bool reversed = false;                            // takes the last rows first
  ptx::Eviction eviction = ptx::Eviction::kNormal;  // L2's policy for x

  // The hidden layer can be larger than L2, which then holds the rows that were written last. So those go first, and
  // rows are loaded as evict-first to make way for them. With a large N, the tiles that share a row run too far apart
  // in time for that hint.
  GemmProblem on_hidden_layer() const {
    GemmProblem problem = *this;
    constexpr int kNarrow = 1024;
    problem.reversed = true;
    problem.eviction = problem.layer.out <= kNarrow ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
    return problem;
  }
};

}  // namespace gpt2
