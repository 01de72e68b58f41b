// The second RMSNorm and the MLP as two GEMMs. The first has gate and up, and SwiGLU in its epilogue.
#include "block.cuh"
#include "folded_rms.cuh"
#include "outputs.cuh"

using namespace gpt2;
using namespace gpt2::llama;

GPT2_DEFINE_KERNEL(norm_gate_up)

cudaError_t llama::run_norm_mlp(const Dataflow& flow, const Storage* x, fused::RowMoments moments) {
  const BlockArgs& args = flow.args;
  const auto epilogue = [&](auto source) {
    return FoldedRms<Gated, decltype(source)>{{flow.hidden()}, args.eps, source};
  };
  const GemmProblem gate_and_up = {x, flow.rows, flow.gate_and_up_layer(), flow.down_layer()};
  GPT2_TRY(fused::folded_gemm<Kernel>(gate_and_up, epilogue, moments, args.call.stream));
  return run_mlp_out({flow.hidden(), flow.rows, flow.down_layer()}, {args.out, x}, args.call.stream);
}

extern "C" size_t norm_mlp_packed_bytes(const FoldedArgs* args) { return fused::first_layer(*args).bytes(); }

extern "C" int norm_mlp_pack(const FoldedArgs* args) { return fused::pack_first_layer(*args); }

extern "C" size_t norm_mlp_workspace_bytes(const BlockArgs* args) { return Dataflow{*args}.bytes(); }

extern "C" int norm_mlp(const BlockArgs* args) {
  const Dataflow flow = {*args};
  return run_norm_mlp(flow, args->x, {flow.moments()});
}
