// The GEMM's tile shapes on Hopper, and the cost model that picks among them.
#pragma once

#include "../common/gemm_tiles.cuh"
#include "gemm.cuh"

namespace gpt2::sm90 {

// A K block takes as long as the slowest of the tensor cores, the SM's load bandwidth and L2's. Rates are bytes a
// cycle. The constants are fitted to an H100's times for each tile inside the fused block, and only differences mean
// anything.
struct CostModel {
  template <class Tile>
  static float cycles(const GemmProblem& problem) {
    constexpr float kOutputsPerCycle = 34, kIdleColumns = 27, kSmRate = 59, kMulticastShare = 0.84f, kL2Rate = 7500;
    constexpr float kTileCycles = 2700, kPingPongEpilogue = 0.27f, kEpilogue = 0.19f, kClusterCycles = 160;
    constexpr float kSplitCycles = 1500, kSplitPerOutput = 0.15f;
    constexpr int kFewestKBlocks = 6;  // fewer take as long, in the latency of their loads
    constexpr int kOutputs = Tile::kRows * Tile::kColumns;
    const TileOrder<Tile> order(problem);
    if (order.k_blocks < Tile::kSplitK) return INFINITY;
    const int workers = resident_ctas(problem.sms, Tile::kCluster) / Tile::kCluster;
    const float waves = ceil_div(order.tiles(), workers);
    const float busy = std::min(order.tiles(), workers) * Tile::kCluster;
    // Over a long K, multicast saves nothing on weights that have been prefetched to L2.
    const bool from_l2 = problem.layer.in > problem.layer.out && problem.layer.suits_prefetch(problem.rows);
    const float weight_share = Tile::kMulticast > 1 && !from_l2 ? kMulticastShare : 1;
    const int k_blocks = std::max<int>(ceil_div(order.k_blocks, Tile::kSplitK), kFewestKBlocks);
    const float k_block_cycles =
        std::max({Tile::kRows * (Tile::kColumns + kIdleColumns) / kOutputsPerCycle,
                  (Tile::kInputBytes + Tile::kWeightBytes * weight_share) / kSmRate,
                  busy * (Tile::kInputBytes + Tile::kWeightBytes / Tile::kMulticast) / kL2Rate});
    const float epilogues = kOutputs * (Tile::kTeams > 1 ? kPingPongEpilogue : waves * kEpilogue);
    const float reductions = Tile::kSplitK > 1 ? waves * (kSplitCycles + kOutputs * kSplitPerOutput) : 0;
    return waves * (k_blocks * k_block_cycles + kTileCycles) + epilogues + reductions +
           (Tile::kCluster > 1) * kClusterCycles;
  }
};

template <class... Choices>
using Tiles = GemmTiles<Gemm, CostModel, Choices...>;

// The three schedules. GemmTile explains them.
template <int kRows, int kColumns, int kMulticast = 1>
using Cooperative = GemmTile<kRows, kColumns, 2, 1, kMulticast>;
template <int kRows, int kColumns, int kMulticast = 1>
using PingPong = GemmTile<kRows, kColumns, 1, 2, kMulticast>;
template <int kRows, int kColumns, int kSplitK>
using SplitK = GemmTile<kRows, kColumns, kRows / kWgmmaM, 1, 1, kSplitK>;

// The rest depends on the tunables, and one library can hold sources that are tuned differently. So it has internal
// linkage, or the linker could give one source another's definition.
#if !GPT2_INT4_WEIGHTS
namespace {

// Any tunable replaces the lists with one tile. SPLIT_K applies to the GEMMs that add a residual.
#if defined(BLOCK_M) || defined(BLOCK_N) || defined(TEAMS) || defined(MULTICAST) || defined(SPLIT_K)
#define GPT2_TUNED
#ifndef BLOCK_M
#define BLOCK_M 128
#endif
#ifndef BLOCK_N
#define BLOCK_N 128
#endif
#ifndef TEAMS
#define TEAMS (BLOCK_M > 128 || BLOCK_N > 192 ? 1 : 2)
#endif
#ifndef MULTICAST
#define MULTICAST 1
#endif
static_assert(BLOCK_M == 64 || BLOCK_M == 128 || BLOCK_M == 256, "block_m must be 64, 128 or 256");
static_assert(BLOCK_N % 32 == 0 && BLOCK_N >= 32 && BLOCK_N <= 256, "block_n must be a multiple of 32, up to 256");
static_assert((TEAMS == 1 || TEAMS == 2) && (MULTICAST == 1 || MULTICAST == 2), "teams and multicast must be 1 or 2");
using TunedTile = GemmTile<BLOCK_M, BLOCK_N, (TEAMS == 1 && BLOCK_M > 64 ? 2 : 1), TEAMS, MULTICAST>;
using PlainTiles = Tiles<TunedTile>;
[[maybe_unused]] constexpr bool kHasInlineMoments = TunedTile::kMmasM == 1 && TunedTile::kHasSpareRegisters;
using InlineMomentTiles = PlainTiles;
#if SPLIT_K > 1
static_assert(BLOCK_M <= 128 && (SPLIT_K == 2 || SPLIT_K == 4), "split_k must be 1, 2 or 4, with block_m up to 128");
using ResidualTiles = Tiles<SplitK<BLOCK_M, BLOCK_N, SPLIT_K>>;
#else
using ResidualTiles = PlainTiles;
#endif
#else
// Small tiles spread few rows over the card, and the many widths let one wave fill it. With many waves, 192 divides
// GPT-2's 768 and 160 its 1600.
using PlainTiles = Tiles<PingPong<64, 64, 2>, PingPong<64, 96>, PingPong<64, 128>, PingPong<64, 192>,
                         Cooperative<128, 96, 2>, Cooperative<128, 128, 2>, Cooperative<128, 160, 2>,
                         Cooperative<128, 192>, Cooperative<128, 256>, PingPong<128, 160, 2>, PingPong<128, 192, 2>>;
// For a folded LayerNorm that takes its own moments.
[[maybe_unused]] constexpr bool kHasInlineMoments = true;
using InlineMomentTiles =
    Tiles<PingPong<64, 64>, PingPong<64, 96>, PingPong<64, 192>, Cooperative<128, 160, 2>, Cooperative<128, 192>>;
// These GEMMs have a small N and a large K, so with few rows only split-K gives enough tiles. With FP8
// the widest ping-pong tiles would spill.
constexpr int kWidest = kLinearInFp8 ? 128 : 192;
using ResidualTiles =
    Tiles<SplitK<64, 64, 2>, SplitK<64, 64, 4>, SplitK<128, 64, 2>, SplitK<128, 64, 4>, PingPong<64, 96>,
          PingPong<64, 96, 2>, PingPong<64, 128, 2>, Cooperative<128, 96, 2>, Cooperative<128, 128, 2>,
          Cooperative<128, 160, 2>, Cooperative<128, 192>, Cooperative<128, 224, 2>, Cooperative<128, 256>,
          PingPong<128, kWidest - 32, 2>, PingPong<128, kWidest, 2>>;
#endif

}  // namespace
#endif
}  // namespace gpt2::sm90
