// A whole Llama block behind one call: a chain of five kernels under PDL.
#include "block.cuh"

#include "../fused/block_on.cuh"

using namespace gpt2;
using namespace gpt2::llama;

extern "C" size_t block_workspace_bytes(const BlockArgs* args) { return Dataflow{*args}.bytes(); }

extern "C" int block(const BlockArgs* args) {
  const Dataflow flow = {*args};
  fused::RowMoments moments = {flow.moments()};
  const GemmProblem proj = {flow.attended(), flow.rows, flow.proj_layer(), flow.gate_and_up_layer()};
  GPT2_TRY(run_norm_qkv(flow, flow.qkv()));
  GPT2_TRY(run_attention({flow.attention(), args->cache}));
  GPT2_TRY(run_proj_gemm(proj, {flow.residual(), args->x, moments.data}, args->call.stream, &moments.parts));
  return run_norm_mlp(flow, flow.residual(), moments);
}
