// A GEMM with its norm folded in: where the rows' moments come from, and on which tiles.
#pragma once

#include "../common/arch.cuh"
#include "../common/stages/gemms.cuh"
#include "block.h"
#include "folded_norm.cuh"

namespace gpt2::fused {

// A buffer for every row's moments. `parts` is how many an earlier epilogue has written for each row, or 0 if none has.
struct RowMoments {
  Moments* data;
  int parts = 0;
};

// These depend on the tunables, so they have internal linkage, as in gemm_tiles.cuh.
namespace {

// Whether computing the moments inside the GEMM is faster than launching `row_moments` before it.
[[maybe_unused]] bool prefers_inline_moments(const GemmProblem& problem) {
  constexpr float kInlineSlowdown = 1.05f, kLaunchCycles = 1500, kBytesPerCycle = 2500;
  const float launch = kLaunchCycles + float(problem.rows) * problem.layer.in * sizeof(Operand) / kBytesPerCycle;
  return arch::InlineMomentTiles::fastest(problem).cycles * kInlineSlowdown <
         arch::PlainTiles::fastest(problem).cycles + launch;
}

// `epilogue(source)` gives the epilogue that takes its moments from there.
template <class Kernel, class MakeEpilogue>
cudaError_t folded_gemm(const GemmProblem& problem, MakeEpilogue epilogue, RowMoments moments, cudaStream_t stream) {
  return few_rows_or<Kernel, PlainSkinnyTiles>(problem, epilogue(InlineMoments{}), stream, [&](const auto& problem) {
    if constexpr (arch::kHasInlineMoments) {
      if (!moments.parts && prefers_inline_moments(problem)) {
        return arch::InlineMomentTiles::launch<Kernel>(problem, epilogue(InlineMoments{}), stream);
      }
    }
    if (!moments.parts) GPT2_TRY(take_moments(problem.x, moments.data, problem.rows, problem.layer.in, stream));
    return arch::PlainTiles::launch<Kernel>(problem, epilogue(StoredMoments{moments.data, std::max(moments.parts, 1)}),
                                            stream);
  });
}

template <class Kernel, bool kGelu>
cudaError_t folded_layernorm_gemm(const GemmProblem& problem, Operand* out, float eps, RowMoments moments,
                                  cudaStream_t stream) {
  const auto epilogue = [&](auto source) { return FoldedNorm<kGelu, decltype(source)>{out, eps, source}; };
  return folded_gemm<Kernel>(problem, epilogue, moments, stream);
}

}  // namespace

// Its two uses, in norm_qkv.cu and norm_mlp.cu.
cudaError_t folded_qkv(const GemmProblem& problem, Operand* out, float eps, RowMoments moments, cudaStream_t stream);
cudaError_t folded_fc(const GemmProblem& problem, Operand* out, float eps, RowMoments moments, cudaStream_t stream);

inline PackedLinear first_layer(const FoldedArgs& args) {
  return {args.call.packed, int(args.width), int(args.features)};
}

inline cudaError_t pack_first_layer(const FoldedArgs& args) {
  return pack({args.weight, args.bias, args.norm_weight, args.norm_bias}, first_layer(args), args.call.stream);
}

}  // namespace gpt2::fused
