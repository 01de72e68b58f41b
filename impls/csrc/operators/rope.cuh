// RoPE of the queries and the keys, behind an RMSNorm of each head if there is one. A thread has a vector of a head's
// first half and its partners in the second, so it can work in place.
#pragma once

#include "args.h"
#include "rows.cuh"

namespace gpt2::operators {

template <bool kAligned>
__global__ void __launch_bounds__(kMaxThreads) rope(const __grid_constant__ RopeArgs args, const RowThreads threads) {
  const unsigned all_heads = args.q.heads + args.k.heads;
  const unsigned token = threads.row() / all_heads;
  const bool is_key = threads.row() % all_heads >= args.q.heads;
  const RopeHeads& own = is_key ? args.k : args.q;
  const int head = threads.row() % all_heads - (is_key ? args.q.heads : 0);
  const int feature = threads.column(0);
  const int left = token < args.tokens ? args.half - feature : 0;
  const Storage* from = own.source + token * own.from_token_stride + head * own.from_head_stride + feature;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const Vec loaded[2] = {load<kAligned>(left, from), load<kAligned>(left, from + args.half)};
  const float position = args.positions.of(left > 0 ? token : 0);
  float frequencies[kVecSize];
  load<kAligned, Vec8<float>>(left, args.inv_freq + feature).unpack(frequencies);
  float halves[2][kVecSize];
  loaded[0].unpack(halves[0]);
  loaded[1].unpack(halves[1]);

  if (args.q.norm || args.k.norm) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) squares += halves[0][j] * halves[0][j] + halves[1][j] * halves[1][j];
    const float rstd = rsqrtf(threads.sum(squares) / (2 * args.half) + args.eps);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!own.norm) break;
      float weights[kVecSize];
      load<kAligned>(left, own.norm + i * args.half + feature).unpack(weights);
#pragma unroll
      for (int j = 0; j < kVecSize; ++j) halves[i][j] *= rstd * weights[j];
    }
  }

#pragma unroll
  for (int j = 0; j < kVecSize; ++j) {
    const float2 turned = Rotation(position, frequencies[j], args.scale).of(halves[0][j], halves[1][j]);
    halves[0][j] = turned.x;
    halves[1][j] = turned.y;
  }
  Storage* to = own.to + token * own.to_token_stride + head * own.to_head_stride + feature;
  store<kAligned>(left, to, Vec::pack(halves[0]));
  store<kAligned>(left, to + args.half, Vec::pack(halves[1]));
}

template <bool kAligned>
cudaError_t run(const RopeArgs& args) {
  const int64_t rows = args.tokens * (args.q.heads + args.k.heads);
  return RowThreads::of(rows, args.half, 1).launch_on<rope<kAligned>>(rows, args);
}

}  // namespace gpt2::operators
