// An exact fp32 GEMM on the CUDA cores, for every card: register tiles fed from a ring of shared-memory stages.
//
// A CTA of 128 threads owns 96 × 64 or 32 × 64 outputs, so a thread has 6 × 8 or 2 × 8. Larger tiles leave room for too
// few warps. It walks the depth 16 or 32 at a time through three stages, which at 40 KB fit sm_75 too.
//
// Every thread both copies and multiplies, and copies run two slices ahead. The one barrier per slice says that this
// slice has landed and that every thread has left the one before, whose stage the next copy then fills.
#pragma once

#include "../common/portable/gemm.cuh"
#include "tiles.cuh"

namespace gpt2::simt {

template <class Tile>
struct GemmShared {
  PaddedTile<Tile::kM, Tile::kK> x[Tile::kStages];
  PaddedTile<Tile::kK, Tile::kN> weight[Tile::kStages];
};

template <class Tile, class Epilogue>
__global__ void __launch_bounds__(kCtaThreads) fp32_gemm(const Product<float, float> product, const Epilogue epilogue) {
  using Sums = Accumulator<Tile::kM, Tile::kN>;
  constexpr int kStages = Tile::kStages;
  auto& shared = dynamic_shared<GemmShared<Tile>>();
  const OutputTile<Tile, float, float> tile(product);

  Window<float> x = tile.x, weight = tile.weight;
  const auto copy_next_slice = [&](int stage) {  // zeros past the end, so the loop needs no tail
    copy_tile<kCtaThreads>(shared.x[stage], x);
    copy_tile<kCtaThreads>(shared.weight[stage], weight);
    ptx::commit_copies();
    x = x.right(Tile::kK), weight = weight.down(Tile::kK);
  };

  ptx::await_inputs();
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copy_next_slice(stage);

  Sums sums;
  int reading = 0, vacant = kStages - 1;
#pragma unroll 1
  for (int left_to_do = product.depth; left_to_do > 0; left_to_do -= Tile::kK) {
    ptx::await_copies<kStages - 2>();
    copy_next_slice(vacant);
    sums.add(shared.x[reading], shared.weight[reading]);
    vacant = reading, reading = reading + 1 == kStages ? 0 : reading + 1;
  }

  ptx::release_dependents();
  ptx::await_copies<0>();  // no copy may outlive the CTA's shared memory
#pragma unroll
  for (int j = 0; j < Sums::kOwnColumns; j += kRun) {
    float runs[Sums::kOwnRows][kRun];
#pragma unroll
    for (int i = 0; i < Sums::kOwnRows; ++i) sums.get_run(i, j, runs[i]);
    tile.finish(epilogue, runs, [&](int i) { return Cell{Sums::row(i), Sums::column(j)}; });
  }
}

template <int kTileM, int kTileN, int kTileK = 16, int kStageCount = 3>
struct GemmTile {
  static constexpr int kM = kTileM, kN = kTileN, kK = kTileK, kStages = kStageCount, kThreads = kCtaThreads;
  static constexpr int kLoadCost = 16;  // an estimate; lower than for tensor cores, as the arithmetic is slower
  static_assert(kStages >= 2, "The pipeline needs stages=2 or more.");
  static_assert(kK % kRun == 0, "block_k must be a multiple of 4.");

  template <class Epilogue>
  static cudaError_t run(const Product<float, float>& product, const Epilogue& epilogue, const Launch& how) {
    return launch<fp32_gemm<GemmTile, Epilogue>, sizeof(GemmShared<GemmTile>)>(how, product, epilogue);
  }
};

// Any tunable replaces the rule with one tile, which has the large tile's values for the rest.
#if defined(BLOCK_M) || defined(BLOCK_N) || defined(BLOCK_K) || defined(STAGES)
#ifndef BLOCK_M
#define BLOCK_M 96
#endif
#ifndef BLOCK_N
#define BLOCK_N 64
#endif
#ifndef BLOCK_K
#define BLOCK_K 16
#endif
#ifndef STAGES
#define STAGES 3
#endif
using Gemm = Cheapest<GemmTile<BLOCK_M, BLOCK_N, BLOCK_K, STAGES>>;
#else
// One CTA's four warps cannot keep an SM busy, so the large tile is for products that give each SM two or more.
struct Gemm {
  using Large = GemmTile<96, 64>;
  using Small = GemmTile<32, 64, 32>;

  template <class Epilogue>
  static cudaError_t run(const Product<float, float>& product, const Epilogue& epilogue, cudaStream_t stream) {
    return tile_count<Large>(product.rows, product.columns) >= 2 * sm_count()
               ? Cheapest<Large>::run(product, epilogue, stream)
               : Cheapest<Small>::run(product, epilogue, stream);
  }
};
#endif

}  // namespace gpt2::simt
