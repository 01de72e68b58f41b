// Asks the Blackwell cost model for a GEMM's tile, on the host alone.
#include "../../impls/csrc/fused/folded_gemm.cuh"

using namespace gpt2;
using namespace gpt2::sm100;

struct Chosen {
  int columns, pair, split_k, slices, reads_input;
  int waves, k_blocks;  // of one CTA
  float k_block_cycles;
};

template <class List>
static Chosen chosen_from(const GemmProblem& problem) {
  Chosen chosen;
  List::with_best(problem, [&](auto tile) {
    using Tile = decltype(tile);
    const TileOrder<Tile> order(problem);
    const int workers = std::min(order.tiles(), resident_ctas(problem.sms, Tile::kCluster) / Tile::kCluster);
    chosen = {Tile::kColumns,
              Tile::kMmaCtas,
              Tile::kSplitK,
              Tile::kColumns / Tile::Slice::kColumns,
              Tile::kReadsInput,
              ceil_div(order.tiles(), workers),
              ceil_div(order.k_blocks, Tile::kSplitK),
              CostModel::k_block_cycles<Tile>(workers * Tile::kCluster)};
    return cudaSuccess;
  });
  return chosen;
}

enum Kind { kPlain, kNeedsMoments, kAddsResidual };

extern "C" Chosen choose(int rows, int in, int out, Kind kind, int sms) {
  const GemmProblem problem = {nullptr, rows, {nullptr, in, out}, {}, sms};
  if (kind == kNeedsMoments && fused::prefers_inline_moments(problem)) return chosen_from<InlineMomentTiles>(problem);
  return kind == kAddsResidual ? chosen_from<ResidualTiles>(problem) : chosen_from<PlainTiles>(problem);
}
