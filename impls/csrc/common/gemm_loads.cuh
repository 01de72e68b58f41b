// A persistent GEMM's operands, and the order in which its producer loads them.
#pragma once

#include "tile_order.cuh"

namespace gpt2 {

// The kCtasM CTAs of a cluster that lie along M each fetch a share of their tile's weights.
template <class Tile>
struct GemmOperands {
  TmaMatrix<Tile::kRows> input;
  TmaMatrix<Tile::kColumns / Tile::kCtasM> weight;

  cudaError_t describe(const GemmProblem& problem) {
    const auto words = [](const LinearOperand* matrix) { return reinterpret_cast<const Operand*>(matrix); };
    const int depth = problem.layer.in * sizeof(LinearOperand) / sizeof(Operand);  // the maps count 16-bit words
    GPT2_TRY(input.describe(words(problem.x), problem.rows, depth));
    return weight.describe(words(problem.layer.weight()), problem.layer.out, depth);
  }

  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_tensor_map(weight.whole);
    ptx::prefetch_tensor_map(input.whole);
    ptx::prefetch_tensor_map(weight.last);
    ptx::prefetch_tensor_map(input.last);
  }
};

// How many K blocks of weights to load before the input is ready. More would delay the first activations, if those are
// ready already. Weights that come from L2 need less of a start.
template <class Tile, class Pipeline, class Dependency>
__device__ __forceinline__ int early_k_blocks(bool expects_l2 = false) {
  const int fitting = max((expects_l2 ? 24 : 48) * 1024 / Tile::kWeightBytes, 1);
  return min(min(Pipeline::kStages, Dependency::kEarlyKBlocks), fitting);
}

// The weights of the first `early` K blocks are loaded before `wait_for_input` is called, and activations only after.
// Both loads take a pipeline state and a K block, and `load_weight` acquires the stage.
template <class State, class LoadWeight, class WaitForInput, class LoadInput>
__device__ __forceinline__ void load_k_blocks(State& state, int k_blocks, int early, LoadWeight load_weight,
                                              WaitForInput wait_for_input, LoadInput load_input) {
  auto ahead = state;
#pragma unroll 1
  for (int k_block = 0; k_block < min(early, k_blocks); ++k_block) {
    load_weight(ahead, k_block);
    ahead.advance();
  }
  wait_for_input();
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    if (k_block >= early) load_weight(state, k_block);
    load_input(state, k_block);
    state.advance();
  }
}

}  // namespace gpt2
