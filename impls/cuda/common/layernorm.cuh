// LayerNorm, a warp per row: 16-byte accesses, statistics in fp32.
//
// A warp keeps the first kCachedOctets * 256 elements of its row in registers, so a row that fits is read once.
// Longer rows read their tail again for each pass. The variance is taken about the mean, not as a difference of
// moments, so rows with a large mean lose nothing. Widths must be multiples of 8.
#pragma once

#include "launch.cuh"
#include "math.cuh"

namespace gpt2 {

// The work of the `cta`-th CTA, which has kWarps warps. `args` has the fields of LayernormArgs, and its `out` may be of
// a narrower type than the rest.
template <int kCachedOctets, int kWarps, class Args>
__device__ __forceinline__ void normalise_rows(const Args& args, unsigned cta) {
  using Chunk = Octet<std::decay_t<decltype(*args.x)>>;
  using Result = Octet<std::decay_t<decltype(*args.out)>>;
  const int lane = threadIdx.x % kWarp, chunks = args.width / Chunk::kSize;
  const int64_t row = int64_t(cta) * kWarps + threadIdx.x / kWarp;
  release_dependents();
  await_inputs();
  if (row >= args.rows) return;

  const Chunk* x = reinterpret_cast<const Chunk*>(args.x) + row * chunks;
  Chunk cached[kCachedOctets];
#pragma unroll
  for (int i = 0; i < kCachedOctets; ++i) {
    if (lane + i * kWarp < chunks) cached[i] = x[lane + i * kWarp];
  }
  const auto for_each_chunk = [&](auto visit) {
    float values[Chunk::kSize];
#pragma unroll
    for (int i = 0; i < kCachedOctets; ++i) {
      if (lane + i * kWarp < chunks) cached[i].unpack(values), visit(lane + i * kWarp, values);
    }
#pragma unroll 1
    for (int at = lane + kCachedOctets * kWarp; at < chunks; at += kWarp)
      Chunk(x[at]).unpack(values), visit(at, values);
  };

  float sum = 0, squares = 0;
  for_each_chunk([&](int, auto& values) {
    for (float value : values) sum += value;
  });
  const float mean = lane_sum(sum) / args.width;
  for_each_chunk([&](int, auto& values) {
    for (float value : values) squares += (value - mean) * (value - mean);
  });
  const float rstd = rsqrtf(lane_sum(squares) / args.width + args.eps);

  for_each_chunk([&](int at, auto& values) {
    float gain[Chunk::kSize], shift[Chunk::kSize];
    Chunk(reinterpret_cast<const Chunk*>(args.weight)[at]).unpack(gain);
    Chunk(reinterpret_cast<const Chunk*>(args.bias)[at]).unpack(shift);
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) values[i] = (values[i] - mean) * rstd * gain[i] + shift[i];
    reinterpret_cast<Result*>(args.out)[row * chunks + at] = Result::pack(values);
  });
}

}  // namespace gpt2
