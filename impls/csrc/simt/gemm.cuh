// An exact fp32 GEMM on the CUDA cores, for every card: register tiles fed by a multistage cp.async pipeline.
//
// A CTA of 128 threads owns 96 × 64 or 32 × 64 outputs, so a thread has 6 × 8 or 2 × 8. Larger tiles leave room for too
// few warps. K blocks of 16 or 32 pass through three stages, which at 40 KB fit sm_75 too.
//
// Every thread both copies and multiplies, and copies run two K blocks ahead. The one barrier for each K block says
// that it has arrived and that every thread has left the one before, whose stage the next copy then fills.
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
__global__ void __launch_bounds__(kCtaThreads)
    fp32_gemm(const GemmParams<float, float> params, const Epilogue epilogue) {
  using Acc = Accumulator<Tile::kM, Tile::kN>;
  constexpr int kStages = Tile::kStages;
  auto& shared = shared_as<GemmShared<Tile>>();
  const OutputTile<Tile, float, float> tile(params);

  MatrixView<float> x = tile.x;
  MatrixView<float> weight = tile.weight;
  const auto copy_next_k_block = [&](int stage) {  // zeros past the end, so the loop needs no tail
    copy_tile<kCtaThreads>(shared.x[stage], x);
    copy_tile<kCtaThreads>(shared.weight[stage], weight);
    ptx::cp_async_commit();
    x = x.right(Tile::kK);
    weight = weight.down(Tile::kK);
  };

  ptx::pdl_wait();
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copy_next_k_block(stage);

  Acc acc;
  int read_stage = 0;
  int write_stage = kStages - 1;
#pragma unroll 1
  for (int k_remaining = params.k; k_remaining > 0; k_remaining -= Tile::kK) {
    ptx::cp_async_wait_and_sync<kStages - 2>();
    copy_next_k_block(write_stage);
    acc.add(shared.x[read_stage], shared.weight[read_stage]);
    write_stage = read_stage;
    read_stage = read_stage + 1 == kStages ? 0 : read_stage + 1;
  }

  ptx::pdl_launch_dependents();
  ptx::cp_async_wait_and_sync<0>();  // no copy may outlive the CTA's shared memory
#pragma unroll
  for (int j = 0; j < Acc::kOwnColumns; j += kVec) {
    float vecs[Acc::kOwnRows][kVec];
#pragma unroll
    for (int i = 0; i < Acc::kOwnRows; ++i) acc.get_vec(i, j, vecs[i]);
    tile.finish(epilogue, vecs, [&](int i) { return Coord{Acc::row(i), Acc::column(j)}; });
  }
}

template <int kTileM, int kTileN, int kTileK = 16, int kStageCount = 3>
struct GemmTile {
  static constexpr int kM = kTileM;
  static constexpr int kN = kTileN;
  static constexpr int kK = kTileK;
  static constexpr int kStages = kStageCount;
  static constexpr int kThreads = kCtaThreads;
  static constexpr int kLoadCost = 16;  // an estimate; lower than for tensor cores, as the arithmetic is slower
  static_assert(kStages >= 2, "The pipeline needs stages=2 or more.");
  static_assert(kK % kVec == 0, "block_k must be a multiple of 4.");

  template <class Epilogue>
  static cudaError_t run(const GemmParams<float, float>& params, const Epilogue& epilogue, const Launch& how) {
    return launch<fp32_gemm<GemmTile, Epilogue>, sizeof(GemmShared<GemmTile>)>(how, params, epilogue);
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
using Gemm = CheapestTile<GemmTile<BLOCK_M, BLOCK_N, BLOCK_K, STAGES>>;
#else
// One CTA's four warps cannot keep an SM busy, so the large tile is for GEMMs that give each SM two CTAs or more.
struct Gemm {
  using Large = GemmTile<96, 64>;
  using Small = GemmTile<32, 64, 32>;

  template <class Epilogue>
  static cudaError_t run(const GemmParams<float, float>& params, const Epilogue& epilogue, cudaStream_t stream) {
    return tile_count<Large>(params.rows, params.columns) >= 2 * sm_count()
               ? CheapestTile<Large>::run(params, epilogue, stream)
               : CheapestTile<Small>::run(params, epilogue, stream);
  }
};
#endif

}  // namespace gpt2::simt
