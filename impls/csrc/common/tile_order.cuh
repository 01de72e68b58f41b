// The order in which a persistent GEMM takes its output tiles (rasterisation), and each CTA's share of one.
#pragma once

#include "gemm_problem.cuh"
#include "tensor_map.cuh"

namespace gpt2 {

// A tile's first row and column, and the steps of 64 that this CTA sums over.
struct TileWork {
  int row, column, first_step, steps;
};

// Tiles are numbered down a strip of rows and then across it, so that those in flight together share operands in L2.
template <class Tile>
struct TileOrder {
  int down, across, strip, steps;  // `down` and `strip` count a cluster's peers as one

  TileOrder() = default;
  explicit TileOrder(const Problem& problem)
      : down(ceil_div(problem.rows, Tile::kRows * Tile::kPeers)),
        across(ceil_div(problem.layer.out, Tile::kColumns)),
        steps(problem.layer.in / kSlabWidth) {
    constexpr int kFewAcross = 16, kStripRows = 2048;
    strip = across <= kFewAcross ? 1 : kStripRows / (Tile::kRows * Tile::kPeers);
  }

  __host__ __device__ int tiles() const { return down * across; }

  __device__ __forceinline__ TileWork work(unsigned tile, int rank, bool upwards) const {
    if (upwards) tile = tiles() - 1 - tile;
    const unsigned top = tile / (strip * across) * strip, inside = tile - top * across, height = min(strip, down - top);
    const int part = rank % Tile::kSplit, first_step = steps * part / Tile::kSplit;
    return {int((top + inside % height) * Tile::kPeers + rank % Tile::kPeers) * Tile::kRows,
            int(inside / height) * Tile::kColumns, first_step, steps * (part + 1) / Tile::kSplit - first_step};
  }
};

}  // namespace gpt2
