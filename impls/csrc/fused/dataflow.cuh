// The block's five stages with their buffers, whichever way they are launched.
#pragma once

#include <algorithm>

#include "../common/epilogue_math.cuh"
#include "../common/gemm_problem.cuh"
#include "block.h"

namespace gpt2::fused {

// For `features` elements of each row, and then the moments of `width` of them.
inline size_t workspace_bytes(int rows, size_t features, int width) {
  constexpr int kNarrowestPart = 16;  // columns: a tile of 64, split four ways
  return round_up(rows * (features * sizeof(Operand) + width / kNarrowestPart * sizeof(Moments)), 128);
}

inline AttentionArgs attention_in(const BlockArgs& args, HeadsView q, HeadsView k, HeadsView v, Operand* out) {
  const int64_t head_dim = q.head_stride, keys = args.cache.past ? args.capacity : args.seq;
  return {args.call,  q,        k,           v,          out,  args.batch, args.seq,
          args.heads, head_dim, args.causal, args.scale, keys, args.start, args.length};
}

// Attention's result is kept in the block's output until proj has read it. In a chain, the MLP's hidden layer reuses
// qkv's buffer.
struct Dataflow {
  const BlockArgs& args;
  const bool overlapping;  // stages run at the same time, so no buffer is reused
  const int rows = args.batch * args.seq;
  const int width = args.width;
  const int inner = args.inner;

  Operand* at(size_t features) const { return static_cast<Operand*>(args.call.workspace) + rows * features; }
  Storage* residual() const { return at(0); }  // the residual stream between proj and the MLP
  Operand* qkv() const { return at(width); }
  Operand* hidden() const { return at(overlapping ? 4 * width : width); }
  size_t features() const { return overlapping ? 4 * width + inner : width + std::max(3 * width, inner); }
  Moments* moments() const { return reinterpret_cast<Moments*>(at(features())); }
  size_t bytes() const { return workspace_bytes(rows, features(), width); }

  PackedLinear proj_layer() const { return {args.proj, width, width}; }
  PackedLinear fc_layer() const { return {args.mlp, width, inner}; }

  // It prefetches proj's weights, unless attention would push them out of L2 again.
  GemmProblem qkv_gemm() const {
    constexpr size_t kMostAttentionBytes = 32 << 20;
    const bool prefetches = 4 * sizeof(Operand) * rows * width <= kMostAttentionBytes;
    return {args.x, rows, {args.qkv, width, 3 * width}, prefetches ? proj_layer() : PackedLinear{}};
  }
  GemmProblem proj_gemm() const { return {args.out, rows, proj_layer(), fc_layer()}; }
  GemmProblem fc_gemm() const { return {residual(), rows, fc_layer(), fc_layer().next_layer()}; }
  GemmProblem out_gemm() const { return {hidden(), rows, fc_layer().next_layer()}; }

  AttentionArgs attention() const {
    const int64_t head_dim = width / args.heads;
    const auto third = [&](int i) { return HeadsView{qkv() + i * width, args.seq * 3 * width, 3 * width, head_dim}; };
    return attention_in(args, third(0), third(1), third(2), args.out);
  }
};

// megakernel.cu
size_t megakernel_workspace_bytes(const BlockArgs& args);
cudaError_t launch_megakernel(const BlockArgs& args);

}  // namespace gpt2::fused
