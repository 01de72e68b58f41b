// The block stages that fused/ calls too. Each is compiled once, with the header named beside it.
#pragma once

#include "../attention/args.h"
#include "../epilogue.cuh"

static_assert(!gpt2::kLinearInFp8, "These stages take 16-bit operands. For matmul=fp8, use from_hf or torch.ops.");

namespace gpt2 {

// attention.cuh
cudaError_t run_attention(const CachedAttentionArgs& args);

// proj.cuh. If the epilogue writes moments, `parts` is set to how many it writes for each row.
cudaError_t run_proj_gemm(const GemmProblem& problem, const Residual<Storage>& epilogue, cudaStream_t stream,
                          int* parts = nullptr);

// mlp_out.cuh
cudaError_t run_mlp_out(GemmProblem problem, const Residual<Storage>& epilogue, cudaStream_t stream);

inline PackedLinear packed_layer(const LinearArgs& args) {
  return {args.call.packed, int(args.in_features), int(args.out_features)};
}

}  // namespace gpt2
