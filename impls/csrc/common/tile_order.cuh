// The order in which a persistent GEMM takes its output tiles (rasterisation), and each CTA's share of one.
#pragma once

#include "gemm_problem.cuh"
#include "tensor_map.cuh"

namespace gpt2 {

// A tile's first row and column, and the K blocks (128 bytes wide) that this CTA accumulates.
struct TileWork {
  int row, column, first_k_block, k_blocks;
};

// Grouped ordering: tiles are numbered down a group of `group_m` rows of tiles and then across it, so that those in
// flight together share operands in L2.
template <class Tile>
struct TileOrder {
  int tiles_m, tiles_n, group_m, k_blocks;  // along M, the tiles of a cluster count as one

  TileOrder() = default;
  explicit TileOrder(const GemmProblem& problem)
      : tiles_m(ceil_div(problem.rows, Tile::kRows * Tile::kCtasM)),
        tiles_n(ceil_div(problem.layer.out, Tile::kColumns)),
        k_blocks(ceil_div(problem.layer.in * sizeof(LinearOperand), kBoxRowBytes)) {
    constexpr int kFewTilesN = 16, kGroupRows = 2048;
    group_m = tiles_n <= kFewTilesN ? 1 : kGroupRows / (Tile::kRows * Tile::kCtasM);
  }

  __host__ __device__ int tiles() const { return tiles_m * tiles_n; }

  __device__ __forceinline__ TileWork work(unsigned tile, int rank, bool reversed) const {
    if (reversed) tile = tiles() - 1 - tile;
    const unsigned top = tile / (group_m * tiles_n) * group_m;
    const unsigned inside = tile - top * tiles_n;
    const unsigned height = min(group_m, tiles_m - top);
    const int split = rank % Tile::kSplitK;
    const int first_k_block = k_blocks * split / Tile::kSplitK;
    return {int((top + inside % height) * Tile::kCtasM + rank % Tile::kCtasM) * Tile::kRows,
            int(inside / height) * Tile::kColumns, first_k_block,
            k_blocks * (split + 1) / Tile::kSplitK - first_k_block};
  }
};

}  // namespace gpt2
