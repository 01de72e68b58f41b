// The arguments of attention that appends to a KV cache itself. Python mirrors these structs with ctypes.
#pragma once

#include <gpt2block.h>

// A dense cache, as (batch, capacity, kv_heads, head_dim) views. `past` is null where there is none.
struct CacheArgs {
  HeadsView k, v;
  const int32_t* past;
};

// With a cache, `keys` is its capacity, and `k` and `v` of `attention` hold the new tokens alone. Those are written
// behind each row's `past`. A row without room for them writes nothing, and gives NaN.
struct CachedAttentionArgs {
  AttentionArgs attention;
  CacheArgs cache;
};
