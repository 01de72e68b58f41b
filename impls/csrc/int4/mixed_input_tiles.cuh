// The mixed-input GEMM's tiles, under the names that sm90/gemm_tiles.cuh gives the 16-bit ones.
#pragma once

#include "../common/tile_picker.cuh"
#include "mixed_input_gemm.cuh"

#if GPT2_INT4_WEIGHTS
namespace gpt2::int4_weights {

// The constants are fitted to an H200's times, and only differences mean anything.
struct MixedInputCostModel {
  template <class Tile>
  static float cycles(const GemmProblem& problem) {
    constexpr float kBlockCycles = 400, kRowCycles = 3, kTileCycles = 1000, kEpilogue = 15;
    const int tiles = ceil_div(problem.rows, Tile::kRows) * ceil_div(problem.layer.out, Tile::kColumns);
    const float mainloop = problem.layer.in / kBlockK * (kBlockCycles + Tile::kRows * kRowCycles);
    return ceil_div(tiles, problem.sms) * (mainloop + kTileCycles + Tile::kRows * kEpilogue);
  }
};

template <int... kRows>
struct MixedInputTiles : TilePicker<MixedInputCostModel, MixedInputTile<kRows>...> {
  // It writes no moments, so a folded norm's come from `row_moments`, in one part.
  template <class Kernel, class Epilogue>
  static cudaError_t launch(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream, int* = nullptr) {
    return MixedInputTiles::with_best(problem, [&](auto tile) {
      MixedInputGemm<decltype(tile), Epilogue> gemm = {{}, {}, problem, epilogue};
      GPT2_TRY(gemm.describe());
      return launch_persistent<Kernel>(gemm, problem.sms, stream);
    });
  }
};

}  // namespace gpt2::int4_weights

namespace gpt2::sm90 {
namespace {

#if defined(BLOCK_N) || defined(TEAMS) || defined(MULTICAST) || defined(SPLIT_K)
#error "With four-bit weights, block_m is the GEMM's only tunable."
#elif defined(BLOCK_M)
#define GPT2_TUNED
static_assert(BLOCK_M == 32 || BLOCK_M == 64 || BLOCK_M == 128 || BLOCK_M == 256, "block_m must be 32, 64, 128 or 256");
using PlainTiles = int4_weights::MixedInputTiles<BLOCK_M>;
#else
using PlainTiles = int4_weights::MixedInputTiles<32, 64, 128, 256>;
#endif
[[maybe_unused]] constexpr bool kHasInlineMoments = false;
using InlineMomentTiles = PlainTiles;
using ResidualTiles = PlainTiles;

}  // namespace
}  // namespace gpt2::sm90
#endif
