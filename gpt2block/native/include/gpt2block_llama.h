// The extern "C" form of a Llama block's stages, under the rules of gpt2block.h, except that weights are (out, in).
//
// Every function is `int NAME(const LlamaArgs*)`, with the name that it has in Python:
//
//   stages   rms_norm, qkv_rope, grouped_attention, o_proj, gated_mlp
//   fusions  rms_norm_qkv_rope, grouped_attention_o_proj, o_proj_rms_norm, rms_norm_gated_mlp
//   block    llama_block
//
// The tensors that the Python function takes are set, and the others are null. So is a bias or a head's norm that the
// block does not have.
#pragma once

#include "gpt2block.h"

struct LlamaArgs {
  Call call;
  const Storage* x;               // (rows, width). For o_proj, (rows, heads * head_dim)
  const Storage* residual;        // (rows, width)
  const int32_t* positions;       // (rows,). llama_block gets none, and counts from 0 in each sequence
  HeadsView q, k, v;              // query head h reads KV head h / (heads / kv_heads)
  const int32_t *start, *length;  // as in AttentionArgs, for a library that exports NAME_takes_bounds

  const Storage* norm_weight;
  const Storage* mlp_norm_weight;  // the second RMSNorm's, for llama_block alone
  const Storage *q_weight, *k_weight, *v_weight, *q_bias, *k_bias, *v_bias;
  const Storage *q_norm, *k_norm;  // (head_dim,): an RMSNorm of each head, before RoPE
  const float* inv_freq;           // features i and i + head_dim / 2 turn by position * inv_freq[i], a product in fp32
  const Storage *o_weight, *o_bias;
  const Storage *gate_weight, *up_weight, *down_weight;

  Storage* out;           // dense. qkv_rope's rows have the queries, then the keys, then the values
  Storage* new_residual;  // for o_proj_rms_norm, where `out` is its RMSNorm

  int64_t rows;
  int64_t batch, seq, keys;  // for attention and llama_block
  int64_t width, heads, kv_heads, head_dim, inner;
  int32_t causal;
  float eps;
  float rope_scale;  // multiplies the rotated queries and keys
  float scale;       // of the attention scores
};
