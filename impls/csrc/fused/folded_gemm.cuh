// A GEMM with its LayerNorm folded in: where the rows' moments come from, and on which tiles.
#pragma once

#include "../sm90/gemm_tiles.cuh"
#include "block.h"
#include "folded_norm.cuh"

namespace gpt2::fused {

using WatchingTiles = sm90::Tiles<sm90::InTurns<64, 64>, sm90::InTurns<64, 96>, sm90::InTurns<64, 192>,
                                  sm90::Together<128, 160, 2>, sm90::Together<128, 192>>;

// Room for the moments of every row, and how many parts a row are there already: none, or as an epilogue left them.
struct RowMoments {
  Moments* data;
  int parts = 0;
};

// Whether the GEMM is faster taking the moments itself than with a launch to take them first.
inline bool watches_its_rows(const Problem& problem) {
  constexpr float kWatchSlowdown = 1.05f, kLaunchCycles = 1500, kBytesPerCycle = 2500;
  const float launch = kLaunchCycles + float(problem.rows) * problem.layer.in * sizeof(Operand) / kBytesPerCycle;
  return WatchingTiles::fastest(problem).cycles * kWatchSlowdown < sm90::PlainTiles::fastest(problem).cycles + launch;
}

template <class Kernel, bool kGelu>
cudaError_t folded_gemm(const Problem& problem, Operand* out, float eps, RowMoments moments, cudaStream_t stream) {
#ifndef GPT2_TUNED
  if (!moments.parts && watches_its_rows(problem))
    return WatchingTiles::launch<Kernel>(problem, FoldedNorm<kGelu, WatchedMoments>{out, eps}, stream);
#endif
  if (!moments.parts) GPT2_TRY(take_moments(problem.x, moments.data, problem.rows, problem.layer.in, stream));
  return sm90::PlainTiles::launch<Kernel>(
      problem, FoldedNorm<kGelu, StoredMoments>{out, eps, {moments.data, std::max(moments.parts, 1)}}, stream);
}

// Its two uses, in norm_qkv.cu and norm_mlp.cu.
cudaError_t folded_qkv(const Problem& problem, Operand* out, float eps, RowMoments moments, cudaStream_t stream);
cudaError_t folded_fc(const Problem& problem, Operand* out, float eps, RowMoments moments, cudaStream_t stream);

inline Packed first_layer(const FoldedArgs& args) { return {args.call.packed, int(args.width), int(args.features)}; }

inline cudaError_t pack_first_layer(const FoldedArgs& args) {
  return sm90::pack({args.weight, args.bias, args.gain, args.shift}, first_layer(args), args.call.stream);
}

}  // namespace gpt2::fused
