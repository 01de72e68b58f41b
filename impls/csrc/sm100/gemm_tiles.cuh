// The GEMM's tile shapes on Blackwell, and the cost model that picks among them.
#pragma once

#include "../common/gemm_tiles.cuh"
#include "gemm.cuh"

namespace gpt2::sm100 {

// A K block takes as long as the slowest of the tensor core, its reads of shared memory, the SM's loads and L2. Rates
// are for one cycle. The first two are a B200's published ones. The others are an H100's, with L2's scaled by the SM
// count, since no B200 has been measured.
struct CostModel {
  static constexpr float kOutputsPerCycle = 64;  // of a K block: 8192 FLOP
  static constexpr float kSharedRate = 128, kSmRate = 59, kL2Rate = 8400;

  template <class Tile>
  static float k_block_cycles(int busy_ctas) {
    return std::max({Tile::kRows * Tile::kColumns / kOutputsPerCycle,
                     (Tile::kStageBytes + Tile::kReadsInput * Tile::kInputBytes) / kSharedRate,
                     Tile::kStageBytes / kSmRate, busy_ctas * Tile::kStageBytes / kL2Rate});
  }

  template <class Tile>
  static float cycles(const GemmProblem& problem) {
    constexpr float kEpilogueTrips = 1500, kEpiloguePerOutput = 0.1f, kClusterCycles = 300;
    constexpr float kSplitCycles = 1100, kSplitPerOutput = 0.1f;
    constexpr int kOutputs = Tile::kRows * Tile::kColumns;
    const TileOrder<Tile> order(problem);
    if (order.k_blocks < Tile::kSplitK) return INFINITY;
    const int workers = resident_ctas(problem.sms, Tile::kCluster) / Tile::kCluster;
    const float waves = ceil_div(order.tiles(), workers);
    const int busy_ctas = std::min(order.tiles(), workers) * Tile::kCluster;
    const float mainloop = ceil_div(order.k_blocks, Tile::kSplitK) * k_block_cycles<Tile>(busy_ctas);
    const float reduction = Tile::kSplitK > 1 ? kSplitCycles + kOutputs * kSplitPerOutput : 0;
    const float epilogue = kOutputs * kEpiloguePerOutput / Tile::kSplitK + reduction;
    const float later_tile =
        Tile::kReadsInput ? mainloop + epilogue + kEpilogueTrips : std::max(mainloop, epilogue + kEpilogueTrips);
    return mainloop + (waves - 1) * later_tile + epilogue + (Tile::kCluster > 1) * kClusterCycles;
  }
};

template <class... Choices>
using Tiles = GemmTiles<Gemm, CostModel, Choices...>;

template <int kColumns>
using Pair = GemmTile<kColumns, 2>;
template <int kColumns, int kSplitK>
using SplitK = GemmTile<kColumns, 1, kSplitK>;
template <int kColumns, int kPairCtas>
using Reading = GemmTile<kColumns, kPairCtas, 1, true>;

// The rest depends on the tunables, so it has internal linkage, as in sm90/gemm_tiles.cuh.
namespace {

// Any tunable replaces the lists with one tile. SPLIT_K applies to the GEMMs that add a residual.
#if defined(BLOCK_M) || defined(BLOCK_N) || defined(SPLIT_K)
#define GPT2_TUNED
#ifndef BLOCK_M
#define BLOCK_M 128
#endif
#ifndef BLOCK_N
#define BLOCK_N 128
#endif
static_assert(BLOCK_M == 128 || BLOCK_M == 256, "block_m must be 128, or 256 for a pair of CTAs");
static_assert(BLOCK_N % 32 == 0 && BLOCK_N >= 32 && BLOCK_N <= 256, "block_n must be a multiple of 32, up to 256");
using PlainTiles = Tiles<GemmTile<BLOCK_N, BLOCK_M / 128>>;
[[maybe_unused]] constexpr bool kHasInlineMoments = BLOCK_N <= 192;
using InlineMomentTiles = Tiles<Reading<std::min(BLOCK_N, 192), BLOCK_M / 128>>;
#if SPLIT_K > 1
static_assert(BLOCK_M == 128 && BLOCK_N <= 192, "split_k needs block_m=128, and block_n up to 192");
static_assert(SPLIT_K == 2 || (SPLIT_K == 4 && BLOCK_N % 64 == 0), "split_k must be 1, 2, or 4 if 64 divides block_n");
using ResidualTiles = Tiles<SplitK<BLOCK_N, SPLIT_K>>;
#else
using ResidualTiles = PlainTiles;
#endif
#else
// Pairs load the least for each product. Narrow tiles spread few rows over the card.
using PlainTiles = Tiles<GemmTile<32>, GemmTile<64>, Pair<64>, Pair<128>, Pair<192>, Pair<256>>;
// For a folded LayerNorm that takes its own moments.
[[maybe_unused]] constexpr bool kHasInlineMoments = true;
using InlineMomentTiles = Tiles<Reading<32, 1>, Reading<64, 2>, Reading<128, 2>>;
// These GEMMs have a small N and a large K, so with few rows only split-K gives enough tiles.
using ResidualTiles = Tiles<SplitK<64, 2>, SplitK<64, 4>, SplitK<192, 4>, Pair<64>, Pair<128>, Pair<192>, Pair<256>>;
#endif

}  // namespace
}  // namespace gpt2::sm100
