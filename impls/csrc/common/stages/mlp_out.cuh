// The MLP's second GEMM, with its bias and the residual.
#pragma once

#include "gemms.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(mlp_out)

cudaError_t gpt2::run_mlp_out(GemmProblem problem, const Residual<Storage>& epilogue, cudaStream_t stream) {
  return launch_with_residual<Kernel>(problem.on_hidden_layer(), epilogue, stream);
}
