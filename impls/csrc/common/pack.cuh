// Repacks a linear layer for the GEMM, once, and folds a LayerNorm into it if there is one (epilogue_math.cuh
// has the formula).
//
// The matrix is transposed to (out, in), so a tile can be any number of output columns wide. Within each group of 32,
// output columns are permuted so that the eight accumulators which a thread has in a row are eight neighbouring
// outputs. The epilogue then reads and writes 16 bytes a thread, straight from registers.
#pragma once

#include "../int4/pack.cuh"
#include "linear.cuh"

namespace gpt2 {

#if !GPT2_INT4_WEIGHTS
constexpr int kPackThreads = kGroupColumns * kWarp;

// A CTA takes one group of columns, and transposes it through shared memory 32 rows at a time.
static __global__ void __launch_bounds__(kPackThreads, 1) pack_weights(const Linear layer, const PackedLinear packed) {
  __shared__ float tile[kWarp][kGroupColumns + 1];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int first = blockIdx.x * kGroupColumns;
  float column_sum = 0, beta_dot = 0;
  for (int top = 0; top < packed.in; top += kWarp) {
    tile[warp][lane] = layer.weight[size_t(top + warp) * packed.out + first + lane];
    __syncthreads();
    const int k = top + lane;
    const float weight = tile[lane][warp];
    LinearOperand& stored = packed.weight()[size_t(first + permuted(warp)) * packed.in + k];
#if GPT2_MATMUL == GPT2_FP8
    stored = {uint8_t(pack_codes(weight / *layer.scale, 0))};
#else
    const Operand rounded = layer.gamma ? weight * float(layer.gamma[k]) : weight;
    stored = rounded;
    column_sum += float(rounded);  // of what the GEMM really multiplies by, or the mean would not cancel
#endif
    if (layer.beta) beta_dot += weight * float(layer.beta[k]);
    __syncthreads();
  }
  column_sum = lane_sum(column_sum);
  beta_dot = lane_sum(beta_dot);
  if (lane == 0) {
    packed.bias()[first + warp] = float(layer.bias[first + warp]) + beta_dot;
    packed.column_sums()[first + warp] = kLinearInFp8 ? *layer.scale : column_sum;
  }
}
#endif

// An empty kernel. Under PDL a GEMM loads weights before it waits for the previous kernel, which therefore must not be
// the one that packs them.
static __global__ void pack_fence() {}

inline cudaError_t pack(const Linear& layer, const PackedLinear& packed, cudaStream_t stream) {
  Launch how = {unsigned(packed.out / kGroupColumns), kPackThreads, stream};
  how.dependent = false;
  GPT2_TRY(launch<pack_weights>(how, layer, packed));
  how.grid = 1;
  return launch<pack_fence>(how);
}

}  // namespace gpt2
