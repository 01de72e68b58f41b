// The linear stages for fp32 storage with fp16 operands.
//
// cp.async cannot convert, so operands are rounded before a GEMM starts: the weights once, into `call.packed`, and the
// activations on every call, into the workspace. Biases, residuals and results stay fp32.
#pragma once

#include "../common/portable/round.cuh"
#include "gemm.cuh"

#define GPT2_MIXED (GPT2_DTYPE != GPT2_MATMUL)

#if GPT2_MIXED
namespace gpt2::sm80::mixed {

inline Operand* operands(void* buffer) { return static_cast<Operand*>(buffer); }

inline size_t packed_bytes(const LinearArgs& a) { return a.in_features * a.out_features * sizeof(Operand); }
inline size_t workspace_bytes(const LinearArgs& a) { return a.rows * a.in_features * sizeof(Operand); }

inline cudaError_t pack(const LinearArgs& a) {
  return round_all(a.weight, operands(a.call.packed), a.in_features * a.out_features, a.call.stream);
}

template <class Epilogue>
cudaError_t run_linear(const LinearArgs& a, const Epilogue& epilogue) {
  Operand* x = operands(a.call.workspace);
  Operand* weight = operands(a.call.packed);
  const GemmParams<Operand, Storage> params = {x, weight, a.out, a.rows, int(a.in_features), int(a.out_features)};
  GPT2_TRY(round_all(a.x, x, a.rows * a.in_features, a.call.stream));
  return Gemm::run(params, epilogue, a.call.stream);
}

inline size_t packed_bytes(const MlpArgs& a) { return 2 * a.width * a.inner * sizeof(Operand); }
inline size_t workspace_bytes(const MlpArgs& a) { return a.rows * (a.width + a.inner) * sizeof(Operand); }

inline cudaError_t pack(const MlpArgs& a) {
  const int64_t count = a.width * a.inner;
  GPT2_TRY(round_all(a.fc_weight, operands(a.call.packed), count, a.call.stream));
  return round_all(a.out_weight, operands(a.call.packed) + count, count, a.call.stream);
}

// A template, so that a file which never calls it compiles none of its kernels.
template <class Dispatch>
cudaError_t run_mlp(const MlpArgs& a) {
  Operand* x = operands(a.call.workspace);
  Operand* hidden = x + a.rows * a.width;
  const Operand* fc_weight = operands(a.call.packed);
  const Operand* out_weight = fc_weight + a.width * a.inner;
  const GemmParams<Operand, Operand> up = {x, fc_weight, hidden, a.rows, int(a.width), int(a.inner)};
  const GemmParams<Operand, Storage> down = {hidden, out_weight, a.out, a.rows, int(a.inner), int(a.width)};
  GPT2_TRY(round_all(a.x, x, a.rows * a.width, a.call.stream));
  GPT2_TRY(Dispatch::run(up, BiasGelu<Storage>{{a.fc_bias}}, a.call.stream));
  return Dispatch::run(down, BiasResidual<Storage>{{a.out_bias}, a.residual}, a.call.stream);
}

}  // namespace gpt2::sm80::mixed
#endif
