// The arguments of the fused operators. Python mirrors these structs with ctypes.
#pragma once

#include <gpt2block.h>

#include "../common/rope.cuh"

// In all of them, `aligned` promises that every row starts on 16 bytes, or 8 in a mask, and has a multiple of eight
// elements.

struct RmsNormArgs {
  Call call;
  const Storage *x, *residual, *weight;  // `residual` and `total` may both be null
  Storage *out, *total;
  int64_t rows, width;
  float eps;
  int32_t aligned;
};

// The queries or the keys.
struct RopeHeads {
  const Storage *source, *norm;  // the weight of an RMSNorm of each head, or null
  Storage* to;
  int64_t from_token_stride, from_head_stride, to_token_stride, to_head_stride, heads;
};

struct RopeArgs {
  Call call;
  RopeHeads q, k;
  gpt2::TokenPositions positions;
  const float* inv_freq;
  int64_t tokens, half;  // a row is half a head
  float scale, eps;
  int32_t aligned;
};

struct SwigluArgs {
  Call call;
  const Storage *gate, *up;
  Storage* out;
  int64_t rows, inner, gate_stride, up_stride;
  int32_t aligned;
};

struct SoftmaxArgs {
  Call call;
  const Storage* scores;
  const uint8_t* mask;  // or null. Its rows are contiguous
  Storage* out;
  int64_t mask_strides[3];
  int64_t batch, heads, seq, keys;
  float scale;
  int32_t causal, aligned;
};

extern "C" int rope(const RopeArgs* args);
