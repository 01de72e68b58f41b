// A fused Llama block's buffers. Its parts `norm_qkv` and `norm_mlp` take BlockArgs too, and read only their own
// weights.
#pragma once

#include "../fused/dataflow.cuh"
#include "../fused/folded_gemm.cuh"

namespace gpt2::llama {

// The MLP's hidden layer reuses the buffers of qkv and of attention's result.
struct Dataflow {
  const BlockArgs& args;
  const int rows = args.batch * args.seq;
  const int width = args.width, inner = args.inner;
  const int attention_width = args.heads * args.head_dim, kv_width = args.kv_heads * args.head_dim;
  const int qkv_width = attention_width + 2 * kv_width;

  Operand* at(size_t features) const { return static_cast<Operand*>(args.call.workspace) + rows * features; }
  Storage* residual() const { return at(0); }  // the residual stream between proj and the MLP
  Operand* qkv() const { return at(width); }
  Operand* attended() const { return at(width + qkv_width); }
  Operand* hidden() const { return at(width); }
  size_t features() const { return width + std::max(qkv_width + attention_width, inner); }
  Moments* moments() const { return reinterpret_cast<Moments*>(at(features())); }
  size_t bytes() const { return fused::workspace_bytes(rows, features(), width); }

  PackedLinear qkv_layer() const { return {args.qkv, width, qkv_width}; }
  PackedLinear proj_layer() const { return {args.proj, attention_width, width}; }
  PackedLinear gate_and_up_layer() const { return {args.mlp, width, 2 * inner}; }
  PackedLinear down_layer() const { return {args.down, inner, width}; }

  AttentionArgs attention() const {
    const auto from = [&](int column) {
      return HeadsView{qkv() + column, args.seq * qkv_width, qkv_width, args.head_dim};
    };
    return fused::attention_in(args, from(0), from(attention_width), from(attention_width + kv_width), attended());
  }
};

// In norm_qkv.cu and norm_mlp.cu. The second reads `x`, and writes the block's output.
cudaError_t run_norm_qkv(const Dataflow& flow, Operand* out);
cudaError_t run_norm_mlp(const Dataflow& flow, const Storage* x, fused::RowMoments moments);

}  // namespace gpt2::llama
