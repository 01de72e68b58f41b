// A linear layer as it is given to be packed, and the order of its packed columns. pack.cuh says why.
#pragma once

#include "gemm_problem.cuh"

namespace gpt2 {

constexpr int kGroupColumns = 32;  // output columns that are permuted among themselves

struct Linear {
  const Storage *weight, *bias;
  const Storage *gamma = nullptr, *beta = nullptr;  // of the LayerNorm to fold in
  const float* scale = nullptr;                     // of FP8 weights
};

// Output 8q + 2j + e of a group is computed in the instruction's column 8j + 2q + e.
__host__ __device__ constexpr int permuted(int column) { return column % 8 / 2 * 8 + column / 8 * 2 + column % 2; }

// The same for any column of a layer. It is its own inverse.
__device__ __forceinline__ unsigned permuted_in_group(unsigned column) {
  return column / kGroupColumns * kGroupColumns + permuted(column % kGroupColumns);
}

}  // namespace gpt2
