// The block stages that fused/ calls too. Each is compiled once, in the file named beside it.
#pragma once

#include "attention_args.h"
#include "gemm.cuh"

namespace gpt2::sm90 {

// attention.cu
cudaError_t run_attention(const CachedAttentionArgs& args);

// proj.cu. If the epilogue writes moments, `parts` is set to how many it writes for each row.
cudaError_t run_proj_gemm(const GemmProblem& problem, const Residual<Storage>& epilogue, cudaStream_t stream,
                          int* parts = nullptr);

// mlp_out.cu
cudaError_t run_mlp_out(GemmProblem problem, const Residual<Storage>& epilogue, cudaStream_t stream);

inline PackedLinear packed_layer(const LinearArgs& args) {
  return {args.call.packed, int(args.in_features), int(args.out_features)};
}

}  // namespace gpt2::sm90
