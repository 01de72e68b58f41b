// When the streaming GEMM runs, and on which tile.
#pragma once

#include "../../int4/streaming_weights.cuh"
#include "streaming_gemm.cuh"

#ifndef GPT2_STREAM_WIDTH
#define GPT2_STREAM_WIDTH 1664
#endif

namespace gpt2 {

#if GPT2_INT4_WEIGHTS
template <class Tile, bool kFolded>
using StreamedFormat = int4_weights::StreamedWeights<Tile, kFolded>;

// Only Hopper has another GEMM for these weights. Its tiles are so wide that a narrow layer would leave most SMs idle.
constexpr bool kStreamsAlways = !GPT2_HOPPER;
inline bool is_streamed(const GemmProblem& problem) {
  constexpr int kMostStripsPerSm = 8;
  const int64_t tiles_m = ceil_div(problem.rows, 16);
  return tiles_m == 1 || tiles_m * problem.layer.out <= kMostStripsPerSm * kStripColumns * problem.sms;
}
#else
template <class Tile, bool kFolded>
using StreamedFormat = PlainWeights<Tile, kFolded>;

// It goes by the block's width, as `is_skinny` does.
constexpr bool kStreamsAlways = false;
inline bool is_streamed(const GemmProblem& problem) {
  return problem.rows <= 16 && std::min(problem.layer.in, problem.layer.out) >= GPT2_STREAM_WIDTH;
}
#endif

// With few strips for each slice of the rows, a warp would wait for its next slice. Four-bit weights leave room for
// twice the warps, which then have half the slices. For Blackwell, ptxas needs more registers than those would leave.
using NarrowStreamingTile = StreamingTile<8, 2, (GPT2_INT4_WEIGHTS && GPT2_HOPPER ? 16 : 8)>;

template <class Kernel, class Epilogue>
cudaError_t launch_streamed(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  const auto on = [&](auto tile) {
    return launch_streaming_gemm<Kernel, decltype(tile), StreamedFormat>(problem, epilogue, stream);
  };
  if (problem.rows > 8) return on(StreamingTile<16, 8>{});
  return strips_per_cta(problem, 8) > NarrowStreamingTile::kStrips ? on(StreamingTile<8, 8>{})
                                                                   : on(NarrowStreamingTile{});
}

}  // namespace gpt2
