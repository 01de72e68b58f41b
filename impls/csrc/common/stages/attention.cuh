// The attention stage: decode attention for few queries behind a cache, or else the persistent kernel.
#pragma once

#include "../few_rows/decode_attention.cuh"
#include "shared.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(attention)

cudaError_t gpt2::run_attention(const CachedAttentionArgs& args) {
  constexpr int kMaxGridYz = 65535;
  const AttentionArgs& own = args.attention;
  if (!args.cache.past && !own.start && !own.length && own.keys == own.seq)
    return arch::launch_attention<Kernel, AllKeys>(own);
  if (own.seq <= kDecodeQueries && std::max(own.batch, own.heads) <= kMaxGridYz) return launch_decode<Kernel>(args);
  return arch::launch_attention<Kernel, BoundedKeys>(args);
}

extern "C" int attention_takes_bounds() { return 1; }

extern "C" int attention(const AttentionArgs* args) { return run_attention({*args}); }

extern "C" int cached_attention(const CachedAttentionArgs* args) { return run_attention(*args); }
