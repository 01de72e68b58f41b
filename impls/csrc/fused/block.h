// The arguments of the fused entry points. Python mirrors these structs with ctypes.
#pragma once

#include "../common/attention/args.h"

// A LayerNorm with the layers after it: qkv, where `out_weight` and `out_bias` are null, or the MLP.
struct FoldedArgs {
  Call call;
  const Storage *norm_weight, *norm_bias, *weight, *bias, *out_weight, *out_bias;
  int64_t width, features;  // into and out of the first layer
  float eps;
  const Storage* x;
  Storage* out;
  int64_t rows;
};

enum LaunchMode : int32_t { kAuto, kChain, kSingle };

struct BlockArgs {
  Call call;
  void *qkv, *proj, *mlp;  // as norm_qkv, proj and norm_mlp packed them
  int64_t width, heads, inner;
  float eps, scale;
  int32_t causal;
  LaunchMode launch;
  const Storage* x;
  Storage* out;
  int64_t batch, seq;
  // Padding and a cache, as in CachedAttentionArgs. Only the chain takes them.
  CacheArgs cache;
  int64_t capacity;
  const int32_t *start, *length;
  // Llama's alone, where `mlp` holds gate and up. The last three may be null.
  void* down;
  int64_t kv_heads, head_dim;
  float rope_scale;
  const float* inv_freq;
  const Storage *q_norm, *k_norm;
  const int32_t* positions;
};

// The block in fp32, which converts its weights to fp16 within the call.
struct ConvertingArgs {
  Call call;
  const float* parameters[12];  // in the order of the block's state dict
  const float* x;
  float* out;
  int64_t batch, seq;
  int32_t causal;
};
