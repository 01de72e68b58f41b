// The skinny GEMM's tile shapes, the cost model that picks among them, and when it beats the persistent GEMM.
#pragma once

#include "../tile_picker.cuh"
#include "skinny_gemm.cuh"

namespace gpt2 {

// Counts what happens behind the PDL wait on the busiest SM: a trip to L2 for each pass of each wave, the rows that it
// loads, the weights that were not there early, and the MMAs. Only differences mean anything.
struct SkinnyCostModel {
  template <class Tile>
  static float cycles(const GemmProblem& problem) {
    constexpr float kTripCycles = 1000, kBytesPerCycle = 50, kMmaCycles = 1.6f;
    const PackedLinear& layer = problem.layer;
    const int ctas = layer.out / Tile::kColumns * ceil_div(problem.rows, Tile::kRows);
    const int per_sm = ceil_div(ctas, problem.sms);
    const int passes = ceil_div(layer.in, Tile::kTileK);
    const float early = std::min(per_sm, Tile::kCtasPerSm) * Tile::kColumns * std::min(layer.in, Tile::kTileK);
    const float loaded = per_sm * float(layer.in) * (Tile::kColumns + std::min(problem.rows, Tile::kRows)) - early;
    const float mmas = per_sm * passes * Tile::kMmasM * Tile::kMmasN * (Tile::kTileK / 16);
    // Loads return in order, so another kernel's weights hold up the activations of a CTA on the same SM.
    const float shared_sm = Tile::kCtasPerSm > 1 ? kTripCycles / 4 : 0;
    return ceil_div(per_sm, Tile::kCtasPerSm) * passes * kTripCycles + loaded * sizeof(Operand) / kBytesPerCycle +
           mmas * kMmaCycles + shared_sm;
  }
};

template <class... Choices>
struct SkinnyTiles : TilePicker<SkinnyCostModel, Choices...> {
  template <class Kernel, class Epilogue>
  static cudaError_t launch(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
    return SkinnyTiles::with_best(
        problem, [&](auto tile) { return launch_skinny_gemm<Kernel, decltype(tile)>(problem, epilogue, stream); });
  }
};

using PlainSkinnyTiles = SkinnyTiles<SkinnyTile<8, 64, 768, 12, 1>, SkinnyTile<8, 32, 1024, 8, 2>,
                                     SkinnyTile<8, 32, 2048, 16, 1>, SkinnyTile<16, 32, 768, 8, 2>>;
// For Blackwell, ptxas needs more registers than three CTAs an SM would leave.
using SmallestSkinnyTile = SkinnyTile<8, 16, 768, 8, (__CUDA_ARCH_LIST__ < 1000 ? 3 : 2)>;
using ResidualSkinnyTiles =
    SkinnyTiles<SmallestSkinnyTile, SkinnyTile<8, 16, 3072, 16, 1>, SkinnyTile<16, 16, 3072, 8, 1>>;

// The skinny GEMM saves a fixed latency, and loads its operands many times over, which costs rows × in × out. The limit
// is where the two balance on an H100. It goes by the block's width, so that all four GEMMs agree: the other GEMM takes
// whole SMs, and leaves its neighbours no room to load early.
inline bool is_skinny(const GemmProblem& problem) {
  constexpr int kMaxRows = 32;
  constexpr int64_t kMaxWork = 27'000'000;
  const int64_t width = std::min(problem.layer.in, problem.layer.out);
  const int padded_rows = problem.rows <= 8 ? 8 : round_up(problem.rows, 16);
  return padded_rows <= kMaxRows && padded_rows * width * width <= kMaxWork;
}

}  // namespace gpt2
