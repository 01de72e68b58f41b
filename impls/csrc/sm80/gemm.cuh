// A 16-bit GEMM for sm_80 and up: a multistage cp.async pipeline into swizzled tiles, ldmatrix, mma.sync.
//
// A CTA owns a kM × kN tile of the output, split over a grid of warps, and takes K in blocks of kK. The tiles are 128 ×
// 128 × 32, 128 × 64 × 64 and 64 × 64 × 64 on 2 × 2 warps, in at most 72 KB. The weights stay (in, out): ldmatrix
// transposes them on the way to registers.
//
// Every warp both copies and multiplies. Copies run kStages - 1 K blocks ahead, and ldmatrix one step of 16 ahead. The
// only barrier comes before a K block's last step, whose operands are in registers by then. It says that the next block
// has arrived and that this one's stage is free, while the tensor cores still have work.
#pragma once

#include "../common/portable/gemm.cuh"
#include "tiles.cuh"

namespace gpt2::sm80 {

template <class Tile, class In>
union GemmShared {
  struct {
    SwizzledTile<In, Tile::kM, Tile::kK> x;
    SwizzledTile<In, Tile::kK, Tile::kN> weight;
  } stages[Tile::kStages];
  typename Tile::Acc::Staging staging[Tile::kThreads / kWarp];
};

template <class Tile, class In, class Out, class Epilogue>
__global__ void __launch_bounds__(Tile::kThreads) mma_gemm(const GemmParams<In, Out> params, const Epilogue epilogue) {
  using Acc = typename Tile::Acc;
  constexpr int kStages = Tile::kStages;
  constexpr int kSteps = Tile::kK / kMmaTile;
  auto& shared = shared_as<GemmShared<Tile, In>>();
  const OutputTile<Tile, In, Out> tile(params);
  const unsigned warp = threadIdx.x / kWarp;
  const int top = warp / Tile::kWarpsN * Acc::kDown * kMmaTile;
  const int left = warp % Tile::kWarpsN * Acc::kAcross * kMmaTile;

  MatrixView<In> x = tile.x;
  MatrixView<In> weight = tile.weight;
  const auto copy_next_k_block = [&](int stage) {  // zeros past the end, so the loop needs no tail
    copy_tile<Tile::kThreads>(shared.stages[stage].x, x);
    copy_tile<Tile::kThreads>(shared.stages[stage].weight, weight);
    ptx::cp_async_commit();
    x = x.right(Tile::kK);
    weight = weight.down(Tile::kK);
  };
  ptx::MmaOperand a[2][Acc::kDown], b[2][Acc::kAcross];
  const auto load_fragments = [&](int stage, int step) {
    const auto& from = shared.stages[stage];
#pragma unroll
    for (int m = 0; m < Acc::kDown; ++m) a[step % 2][m] = from.x.left_operand(top + m * kMmaTile, step * kMmaTile);
#pragma unroll
    for (int n = 0; n < Acc::kAcross; ++n) {
      b[step % 2][n] = from.weight.right_operand(step * kMmaTile, left + n * kMmaTile);
    }
  };

  ptx::pdl_wait();
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copy_next_k_block(stage);
  ptx::cp_async_wait_and_sync<kStages - 2>();
  load_fragments(0, 0);

  Acc acc;
  int read_stage = 0;
  int write_stage = kStages - 1;
#pragma unroll 1
  for (int k_remaining = params.k; k_remaining > 0; k_remaining -= Tile::kK) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) {
        ptx::cp_async_wait_and_sync<kStages - 2>();
        write_stage = read_stage;
        read_stage = read_stage + 1 == kStages ? 0 : read_stage + 1;
      }
      load_fragments(read_stage, (step + 1) % kSteps);
      if (step == 0) copy_next_k_block(write_stage);
#pragma unroll
      for (int m = 0; m < Acc::kDown; ++m) {
#pragma unroll
        for (int n = 0; n < Acc::kAcross; ++n) acc.template add<In>(m, n, a[step % 2][m], b[step % 2][n]);
      }
    }
  }

  ptx::pdl_launch_dependents();
  ptx::cp_async_wait_and_sync<0>();  // the epilogue's staging reuses the pipeline's memory
  acc.for_each_row_block(shared.staging[warp], [&](auto& vecs, auto coord_of) {
    tile.finish(epilogue, vecs, [&](int i) { return Coord{top + coord_of(i).row, left + coord_of(i).column}; });
  });
}

template <int kTileM, int kTileN, int kTileK, int kStageCount, int kWarpsDown = 2, int kWarpsAcross = 2>
struct GemmTile {
  static constexpr int kM = kTileM;
  static constexpr int kN = kTileN;
  static constexpr int kK = kTileK;
  static constexpr int kStages = kStageCount;
  static constexpr int kWarpsN = kWarpsAcross;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarp;
  static constexpr int kLoadCost = 64;  // an estimate of the multiply-adds that an SM does while L2 sends one operand
  static_assert(kStages >= 2, "The pipeline needs stages=2 or more.");
  static_assert(kM % kWarpsDown == 0 && kN % kWarpsAcross == 0, "The warps must divide the tile.");
  using Acc = Accumulator<kM / kWarpsDown, kN / kWarpsAcross>;

  template <class In, class Out, class Epilogue>
  static cudaError_t run(const GemmParams<In, Out>& params, const Epilogue& epilogue, const Launch& how) {
    return launch<mma_gemm<GemmTile, In, Out, Epilogue>, sizeof(GemmShared<GemmTile, In>)>(how, params, epilogue);
  }
};

// Any tunable replaces the rule with one tile, which has the largest tile's values for the rest.
#if defined(BLOCK_M) || defined(BLOCK_N) || defined(BLOCK_K) || defined(STAGES) || defined(WARPS_M) || defined(WARPS_N)
#ifndef BLOCK_M
#define BLOCK_M 128
#endif
#ifndef BLOCK_N
#define BLOCK_N 128
#endif
#ifndef BLOCK_K
#define BLOCK_K 32
#endif
#ifndef STAGES
#define STAGES 4
#endif
#ifndef WARPS_M
#define WARPS_M 2
#endif
#ifndef WARPS_N
#define WARPS_N 2
#endif
using Gemm = CheapestTile<GemmTile<BLOCK_M, BLOCK_N, BLOCK_K, STAGES, WARPS_M, WARPS_N>>;
#else
using Gemm = CheapestTile<GemmTile<128, 128, 32, 4>, GemmTile<128, 64, 64, 3>, GemmTile<64, 64, 64, 4>>;
#endif

}  // namespace gpt2::sm80
