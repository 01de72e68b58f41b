// The attention stage: decode attention for few queries behind a cache, or else the persistent kernel.
#pragma once

#include "../few_rows/decode_attention.cuh"
#include "shared.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(attention)

namespace {

// The keys are split until the card is full, which keeps enough loads in flight. While it has room for a fifth warp in
// each CTA, that one spares the others the step for the new tokens.
cudaError_t run_decode(const CachedAttentionArgs& args) {
  const AttentionArgs& own = args.attention;
  if (own.head_dim != kHeadDim) return cudaErrorInvalidValue;
  using Wide = DecodeAttention<1, shared_heads(), 5, 2>;
  const int64_t room = Wide::kCtasPerSm * sm_count() / (own.batch * own.heads / (own.seq > 1 ? 1 : Wide::kHeads));
  const int splits = std::clamp<int64_t>(std::min(room, ceil_div(own.keys, 4 * kDecodeKeys)), 1, kMaxKvSplits);
  if (own.seq > 1) return launch_decode_attention<Kernel, DecodeAttention<kDecodeQueries, 1, 5, 2>>(args, splits);
  return room ? launch_decode_attention<Kernel, Wide>(args, splits)
              : launch_decode_attention<Kernel, DecodeAttention<1, Wide::kHeads, 4, 3>>(args, splits);
}

}  // namespace

cudaError_t gpt2::run_attention(const CachedAttentionArgs& args) {
  constexpr int kMaxGridYz = 65535;
  const AttentionArgs& own = args.attention;
  if (!args.cache.past && !own.start && !own.length && own.keys == own.seq)
    return arch::launch_attention<Kernel, AllKeys>(own);
  if (own.seq <= kDecodeQueries && std::max(own.batch, own.heads) <= kMaxGridYz) return run_decode(args);
  return arch::launch_attention<Kernel, BoundedKeys>(args);
}

extern "C" int attention_takes_bounds() { return 1; }

extern "C" int attention(const AttentionArgs* args) { return run_attention({*args}); }

extern "C" int cached_attention(const CachedAttentionArgs* args) { return run_attention(*args); }
