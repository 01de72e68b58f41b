// The mlp stage: a GEMM with a bias and GELU into the workspace, then mlp_out.cuh's GEMM.
#pragma once

#include "gemms.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(fc)

static PackedLinear first_layer(const MlpArgs* args) { return {args->call.packed, int(args->width), int(args->inner)}; }

extern "C" size_t mlp_packed_bytes(const MlpArgs* args) {
  return first_layer(args).bytes() + first_layer(args).next_layer().bytes();
}

extern "C" int mlp_pack(const MlpArgs* args) {
  GPT2_TRY(pack({args->fc_weight, args->fc_bias}, first_layer(args), args->call.stream));
  return pack({args->out_weight, args->out_bias}, first_layer(args).next_layer(), args->call.stream);
}

extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return args->rows * args->inner * sizeof(Operand); }

extern "C" int mlp(const MlpArgs* args) {
  Operand* hidden = static_cast<Operand*>(args->call.workspace);
  const int rows = args->rows;
  const PackedLinear first = first_layer(args);
  GPT2_TRY((launch_with_bias<Kernel, true>({args->x, rows, first}, hidden, args->call.stream)));
  return run_mlp_out({hidden, rows, first.next_layer()}, {args->out, args->residual}, args->call.stream);
}
