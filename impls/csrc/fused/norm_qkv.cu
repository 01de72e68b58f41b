// The first LayerNorm and qkv as one GEMM.
#include "folded_gemm.cuh"

using namespace gpt2;
using namespace gpt2::fused;

GPT2_DEFINE_KERNEL(norm_qkv)

cudaError_t fused::folded_qkv(const GemmProblem& problem, Operand* out, float eps, RowMoments moments,
                              cudaStream_t stream) {
  return folded_layernorm_gemm<Kernel, false>(problem, out, eps, moments, stream);
}

extern "C" size_t norm_qkv_packed_bytes(const FoldedArgs* args) { return first_layer(*args).bytes(); }

extern "C" int norm_qkv_pack(const FoldedArgs* args) { return pack_first_layer(*args); }

extern "C" size_t norm_qkv_workspace_bytes(const FoldedArgs* args) { return args->rows * sizeof(Moments); }

extern "C" int norm_qkv(const FoldedArgs* args) {
  const RowMoments moments = {static_cast<Moments*>(args->call.workspace)};
  return folded_qkv({args->x, int(args->rows), first_layer(*args)}, args->out, args->eps, moments, args->call.stream);
}
