// The extern "C" form of a whole block: `int block(const WholeBlockArgs*)`.
//
// The rules of gpt2block.h hold, and `block_workspace_bytes`, `block_packed_bytes` and `block_pack` are optional.
#pragma once

#include "gpt2block.h"

struct WholeBlockArgs {
  Call call;
  const Storage *ln_1_weight, *ln_1_bias;
  const Storage *qkv_weight, *qkv_bias;    // (width, 3 * width)
  const Storage *proj_weight, *proj_bias;  // (width, width)
  const Storage *ln_2_weight, *ln_2_bias;
  const Storage *fc_weight, *fc_bias;    // (width, inner)
  const Storage *out_weight, *out_bias;  // (inner, width)
  const Storage* x;                      // (batch, seq, width)
  Storage* out;                          // the same shape
  int64_t batch, seq, width, heads, inner;
  int32_t causal;
  float eps, scale;
};
