// The arguments of one-token decode. Python mirrors these structs with ctypes.
#pragma once

#include <gpt2block.h>

// Keys or values, (batch, heads, capacity, 64). A head's positions are dense.
struct CacheView {
  Storage* data;
  int64_t batch_stride, head_stride;
};

struct DecodeArgs {
  Call call;
  void *qkv, *proj, *mlp;  // as norm_qkv, proj and norm_mlp packed them
  int32_t width, heads, inner;
  float eps, scale;
  const Storage* x;
  Storage* out;
  CacheView k, v;
  const int32_t *past, *start, *length;  // the last two may be null
  int32_t batch, capacity;
};
