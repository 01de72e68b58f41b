// The whole block behind one call: a chain of kernels under PDL, or on Hopper the megakernel.
#include "block_on.cuh"
#include "dataflow.cuh"
#include "folded_gemm.cuh"

using namespace gpt2;
using namespace gpt2::fused;

namespace {

cudaError_t launch_chain(const BlockArgs& args) {
  const Dataflow flow = {args, false};
  const cudaStream_t stream = args.call.stream;
  RowMoments moments = {flow.moments()};
  GPT2_TRY(folded_qkv(flow.qkv_gemm(), flow.qkv(), args.eps, moments, stream));
  GPT2_TRY(run_attention({flow.attention(), args.cache}));
  GPT2_TRY(run_proj_gemm(flow.proj_gemm(), {flow.residual(), args.x, moments.data}, stream, &moments.parts));
  GPT2_TRY(folded_fc(flow.fc_gemm(), flow.hidden(), args.eps, moments, stream));
  return run_mlp_out(flow.out_gemm(), {args.out, flow.residual()}, stream);
}

// launch=auto takes the chain, since it has more tiles to pick from and its kernel boundaries cost no more than the
// megakernel's counters.
[[maybe_unused]] bool uses_megakernel(const BlockArgs& args) {
  return args.launch == kSingle && !args.cache.past && !args.start && !args.length;
}

}  // namespace

extern "C" size_t block_workspace_bytes(const BlockArgs* args) {
#if GPT2_HOPPER && !GPT2_INT4_WEIGHTS
  if (uses_megakernel(*args)) return megakernel_workspace_bytes(*args);
#endif
  return Dataflow{*args, false}.bytes();
}

extern "C" int block(const BlockArgs* args) {
#if GPT2_HOPPER && !GPT2_INT4_WEIGHTS
  if (uses_megakernel(*args)) return launch_megakernel(*args);
#endif
  return launch_chain(*args);
}
