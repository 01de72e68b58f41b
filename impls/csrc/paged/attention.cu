// Attention over a paged cache, with the append before it. Only Hopper's takes several tokens a row.
#include "append.cuh"
#include "decode.cuh"
#if __CUDA_ARCH_LIST__ == 900
#include "prefill.cuh"

GPT2_DEFINE_KERNEL(paged_prefill)
#endif

using namespace gpt2;
using namespace gpt2::paged;

// The workspace has each row's checked `past`, and then decode's partial results.
static size_t past_bytes(const AppendingPagedArgs& args) {
  return round_up(args.paged.attention.batch * sizeof(int32_t), 128);
}

extern "C" size_t attend_in_pages_workspace_bytes(const AppendingPagedArgs* args) {
  return past_bytes(*args) + (args->paged.attention.seq == 1 ? DecodeParams::of(*args, nullptr).bytes() : 0);
}

extern "C" int attend_in_pages(const AppendingPagedArgs* given) {
  AppendingPagedArgs args = *given;
  const AttentionArgs& own = args.paged.attention;
  if (own.head_dim != kHeadDim || args.paged.kv_fp8 != kIsFp8) return cudaErrorInvalidValue;
  if (args.past) {
    auto* checked_past = static_cast<int32_t*>(own.call.workspace);
    GPT2_TRY(launch_append(args, checked_past));
    args.past = checked_past;
  }
  if (own.seq == 1) {
    const DecodeParams params = DecodeParams::of(args, static_cast<char*>(own.call.workspace) + past_bytes(args));
    const bool follows_gemm = args.past;  // only a block appends
    const bool overlaps = !follows_gemm || !is_long_read(own, args.paged.kv_heads);
    return launch_decode(params, own.call.stream, overlaps);
  }
#if __CUDA_ARCH_LIST__ == 900
  return launch_attention_op<Kernel, Prefill>(args);
#else
  return cudaErrorNotSupported;
#endif
}
