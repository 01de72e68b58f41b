// When the streaming GEMM runs, and on which tile.
#pragma once

#include "../../int4/streaming_weights.cuh"
#include "../tile_picker.cuh"
#include "streaming_gemm.cuh"

#ifndef GPT2_STREAM_WIDTH
#define GPT2_STREAM_WIDTH 1664
#endif

namespace gpt2 {

#if GPT2_INT4_WEIGHTS
// An input of a tile takes as long as the slowest of dequantising, the tensor cores, shared memory and the SM's loads.
// Rates are for one cycle. Only differences mean anything.
struct StreamingCostModel {
  template <class Tile>
  static float cycles(const GemmProblem& problem) {
    constexpr float kWeightRate = 44, kProductRate = 1200, kSharedRate = 110, kLoadRate = 40, kTileCycles = 700,
                    kPairCycles = 1.5f;
    const int rows = std::min(problem.rows, Tile::kMaxRows);
    const int tiles = ceil_div(problem.rows, rows) * ceil_div(problem.layer.out, Tile::kColumns);
    const float weight_bytes = Tile::kColumns / 2.f, input_bytes = rows * sizeof(Operand);
    const float per_input =
        std::max({Tile::kColumns / kWeightRate, Tile::kColumns * Tile::OfWarps::kRows / kProductRate,
                  (2 * weight_bytes + (Tile::kWarpsN + 1) * input_bytes) / kSharedRate,
                  (weight_bytes + input_bytes) / kLoadRate});
    const float alone = Tile::kCtasPerSm == 1 ? 2 * kTileCycles : 0;  // no neighbour can load early
    const int depth = round_up(problem.layer.in, Tile::kKBlocks * kBoxWidth);
    return ceil_div(tiles, problem.sms) * (depth * per_input + kTileCycles + rows * Tile::kColumns / 2 * kPairCycles) +
           alone;
  }
};

// For Blackwell, ptxas needs more registers than two CTAs an SM would leave.
using StreamingTiles = TilePicker<StreamingCostModel, StreamingTile<2, 1, 8>, StreamingTile<2, 4, 2>,
                                  StreamingTile<8, 2, 4>, StreamingTile<16, 2, 4>,
                                  StreamingTile<16, 4, 2, 2, (GPT2_HOPPER ? 2 : 1)>, StreamingTile<32, 4, 2, 2, 1>>;

// Only Hopper has another GEMM for these weights.
constexpr bool kStreamsAlways = !GPT2_HOPPER;
inline bool is_streamed(const GemmProblem& problem) { return problem.rows <= 64; }

template <class Kernel, class Epilogue>
cudaError_t launch_streamed(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  return StreamingTiles::with_best(problem, [&](auto tile) {
    return launch_streaming_gemm<Kernel, decltype(tile), int4_weights::StreamedWeights>(problem, epilogue, stream);
  });
}
#else
constexpr bool kStreamsAlways = false;

// It goes by the block's width, as `is_skinny` does.
inline bool is_streamed(const GemmProblem& problem) {
  return problem.rows <= 16 && std::min(problem.layer.in, problem.layer.out) >= GPT2_STREAM_WIDTH;
}

template <class Kernel, class Epilogue>
cudaError_t launch_streamed(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  if (problem.rows <= 2)
    return launch_streaming_gemm<Kernel, StreamingTile<2, 1, 4>, PlainWeights>(problem, epilogue, stream);
  if (problem.rows <= 8)
    return launch_streaming_gemm<Kernel, StreamingTile<8, 1, 4>, PlainWeights>(problem, epilogue, stream);
  return launch_streaming_gemm<Kernel, StreamingTile<16, 1, 4>, PlainWeights>(problem, epilogue, stream);
}
#endif

}  // namespace gpt2
