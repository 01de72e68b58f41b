// The second LayerNorm and the MLP as two GEMMs.
#include "folded_gemm.cuh"

using namespace gpt2;
using namespace gpt2::fused;

GPT2_DEFINE_KERNEL(norm_fc)

cudaError_t fused::folded_fc(const GemmProblem& problem, Operand* out, float eps, RowMoments moments,
                             cudaStream_t stream) {
  return folded_layernorm_gemm<Kernel, true>(problem, out, eps, moments, stream);
}

extern "C" size_t norm_mlp_packed_bytes(const FoldedArgs* args) {
  return first_layer(*args).bytes() + first_layer(*args).next_layer().bytes();
}

extern "C" int norm_mlp_pack(const FoldedArgs* args) {
  GPT2_TRY(pack_first_layer(*args));
  return pack({args->out_weight, args->out_bias}, first_layer(*args).next_layer(), args->call.stream);
}

extern "C" size_t norm_mlp_workspace_bytes(const FoldedArgs* args) {
  return args->rows * (args->features * sizeof(Operand) + sizeof(Moments));
}

extern "C" int norm_mlp(const FoldedArgs* args) {
  const int rows = args->rows;
  Operand* hidden = static_cast<Operand*>(args->call.workspace);
  const RowMoments moments = {reinterpret_cast<Moments*>(hidden + rows * args->features)};
  GPT2_TRY(folded_fc({args->x, rows, first_layer(*args)}, hidden, args->eps, moments, args->call.stream));
  return run_mlp_out({hidden, rows, first_layer(*args).next_layer()}, {args->out, args->x}, args->call.stream);
}
