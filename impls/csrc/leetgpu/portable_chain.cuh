// The block one stage after another: on the sm80 kernels with fp16 operands, or on the simt ones in exact fp32.
// The weights must lie in one array, as LeetGPU's do.
#pragma once

#include "../common/portable/round.cuh"
#include "../simt/attention.cuh"
#include "../simt/gemm.cuh"
#include "../sm80/attention.cuh"
#include "../sm80/gemm.cuh"
#include "problem.cuh"

namespace gpt2::leetgpu {

constexpr int kNormWarps = 4;

template <class Out>
__global__ void __launch_bounds__(kNormWarps* kWarp) layernorm(const Norm<Out> norm) {
  norm.template run<kNormWarps>(blockIdx.x);
}

// `operands` is the weights as `In`. The tile `Wide` takes the layers that widen a row, and `Narrow` the others.
template <class Wide, class Narrow, class In, class Attend>
cudaError_t run_stages(const Solve& call, const In* operands, Attend attend) {
  using namespace portable;
  const auto normalise = [&](const Layer& layer, const float* input) {
    const Launch how = {unsigned(ceil_div(call.rows, kNormWarps)), kNormWarps * kWarp, call.stream};
    return launch<layernorm<In>>(how, call.norm<In>(layer, input));
  };
  const auto widen = [&](const Layer& layer, auto epilogue) {
    epilogue.bias = call.bias(layer);
    const GemmParams<In, In> params = {call.narrow<In>(), operands + layer.weight, call.wide<In>(), call.rows, layer.in,
                                       layer.out};
    return CheapestTile<Wide>::run(params, epilogue, call.stream);
  };
  const auto add = [&](const Layer& layer, const In* input, const float* residual) {
    const GemmParams<In, float> params = {input, operands + layer.weight, call.output, call.rows, layer.in, layer.out};
    return CheapestTile<Narrow>::run(params, BiasResidual<float>{{call.bias(layer)}, residual}, call.stream);
  };
  GPT2_TRY(normalise(kNorm1, call.x));
  GPT2_TRY(widen(kQkv, Bias<float>{}));
  GPT2_TRY(attend(call.attention<AttentionParams<In, In>, In>()));
  GPT2_TRY(add(kProj, call.narrow<In>(), call.x));
  GPT2_TRY(normalise(kNorm2, call.output));
  GPT2_TRY(widen(kFc, BiasGelu<float>{}));
  return add(kOut, call.wide<In>(), call.output);
}

inline cudaError_t run_on_sm80(const Solve& call) {
  using namespace sm80;
  static_assert(kParameters * sizeof(Operand) <= Solve::kOperandBytes);
  Operand* operands = reinterpret_cast<Operand*>(call.scratch);
  GPT2_TRY(portable::round_all(call.weight(kNorm1), operands, kParameters, call.stream));
  return run_stages<GemmTile<128, 128, 32, 4>, GemmTile<128, 64, 64, 3>>(
      call, operands, [&](const auto& heads) { return attend_with<kHeadDim, 64>(heads, call.stream); });
}

// Every tile fits the 64 KB that sm_75 gives a CTA.
inline cudaError_t run_on_simt(const Solve& call) {
  using namespace simt;
  return run_stages<GemmTile<128, 64>, GemmTile<64, 64>>(
      call, call.weight(kNorm1), [&](const auto& heads) { return attend_with<kHeadDim, 64, 32>(heads, call.stream); });
}

}  // namespace gpt2::leetgpu
