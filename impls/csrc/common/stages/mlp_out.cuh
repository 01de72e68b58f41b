// The MLP's second GEMM, with its bias and the residual.
#pragma once

#include "gemms.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(mlp_out)

// The hidden layer can be larger than L2, which then holds the rows that were written last. So those go first, and rows
// are loaded as evict-first to make way for them. With a large N, the tiles that share a row run too far apart in time
// for that hint.
cudaError_t gpt2::run_mlp_out(GemmProblem problem, const Residual<Storage>& epilogue, cudaStream_t stream) {
  constexpr int kNarrow = 1024;
  problem.reversed = true;
  problem.eviction = problem.layer.out <= kNarrow ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
  return launch_with_residual<Kernel>(problem, epilogue, stream);
}
