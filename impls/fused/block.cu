// The whole block behind one call: a chain of dependent launches, or single.cu's one.
#include "../cuda/hopper/stages.cuh"
#include "dataflow.cuh"
#include "folded_gemm.cuh"

using namespace gpt2::hopper;

namespace {

constexpr int kNarrowestPart = 16;  // columns: a tile of 64, split four ways

cudaError_t launch_chain(const BlockArgs& args) {
  const Dataflow flow = {args, false};
  const cudaStream_t stream = args.call.stream;
  RowMoments moments = {static_cast<Moments*>(flow.rest())};
  GPT2_TRY(folded_gemm<false>(flow.qkv_gemm(), flow.qkv(), args.eps, moments, stream));
  GPT2_TRY(attend(flow.attention(), {}));
  if (takes_own_moments(flow.fc_gemm(), true)) {
    GPT2_TRY(add_product(flow.proj_gemm(), {flow.stream(), args.x}, stream));
  } else {
    GPT2_TRY(add_product(flow.proj_gemm(), {flow.stream(), args.x, moments.data}, stream, &moments.parts));
  }
  GPT2_TRY(folded_gemm<true>(flow.fc_gemm(), flow.hidden(), args.eps, moments, stream));
  return add_product(flow.out_gemm(), {args.out, flow.stream()}, stream);
}

bool in_one_launch(const BlockArgs& args) { return args.launch == kSingle; }

}  // namespace

extern "C" size_t block_workspace_bytes(const BlockArgs* args) {
  if (in_one_launch(*args)) return single_workspace_bytes(*args);
  const Dataflow flow = {*args, false};
  return flow.bytes() + size_t(flow.rows) * (flow.width / kNarrowestPart) * sizeof(Moments);
}

extern "C" int block(const BlockArgs* args) {
  return in_one_launch(*args) ? launch_single(*args) : launch_chain(*args);
}
