// The first RMSNorm, qkv and RoPE as one GEMM. A norm of each head, as Qwen3 has, needs the whole head before RoPE. So
// both of those then take one more kernel.
#include "../operators/args.h"
#include "block.cuh"
#include "folded_rms.cuh"
#include "outputs.cuh"

using namespace gpt2;
using namespace gpt2::llama;

GPT2_DEFINE_KERNEL(norm_qkv)

cudaError_t llama::run_norm_qkv(const Dataflow& flow, Operand* out) {
  const BlockArgs& args = flow.args;
  const TokenPositions positions = {args.positions, args.cache.past, int(args.seq)};
  const bool has_norms = args.q_norm || args.k_norm;
  const Rotary rotary = {out, positions, args.inv_freq, args.rope_scale,
                         has_norms ? 0 : flow.attention_width + flow.kv_width};
  const auto epilogue = [&](auto source) { return FoldedRms<Rotary, decltype(source)>{rotary, args.eps, source}; };
  const GemmProblem problem = {args.x, flow.rows, flow.qkv_layer(), flow.proj_layer()};
  GPT2_TRY(fused::folded_gemm<Kernel>(problem, epilogue, {flow.moments()}, args.call.stream));
  if (!has_norms) return cudaSuccess;

  const auto in_place = [&](Operand* first, const Storage* norm, int64_t heads) {
    return RopeHeads{first, norm, first, flow.qkv_width, kHeadDim, flow.qkv_width, kHeadDim, heads};
  };
  const RopeHeads q = in_place(out, args.q_norm, args.heads);
  const RopeHeads k = in_place(out + flow.attention_width, args.k_norm, args.kv_heads);
  const RopeArgs rest = {args.call,       q,        k,   positions, args.inv_freq, flow.rows, kHeadDim / 2,
                         args.rope_scale, args.eps, true};
  return cudaError_t(rope(&rest));
}

extern "C" size_t norm_qkv_packed_bytes(const FoldedArgs* args) { return fused::first_layer(*args).bytes(); }

extern "C" int norm_qkv_pack(const FoldedArgs* args) { return fused::pack_first_layer(*args); }

extern "C" size_t norm_qkv_workspace_bytes(const BlockArgs* args) { return Dataflow{*args}.bytes(); }

extern "C" int norm_qkv(const BlockArgs* args) { return run_norm_qkv({*args}, args->out); }
