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
  ptx::release_dependents();
  ptx::await_inputs();
  if (row >= args.rows) return;

  const Chunk* x = reinterpret_cast<const Chunk*>(args.x) + row * chunks;
  const Chunk *gains = reinterpret_cast<const Chunk*>(args.weight), *shifts = reinterpret_cast<const Chunk*>(args.bias);
  Chunk cached[kCachedOctets], cached_gains[kCachedOctets], cached_shifts[kCachedOctets];
#pragma unroll
  for (int i = 0; i < kCachedOctets; ++i) {  // the vectors too, or each would be a trip to memory between two stores
    const int at = lane + i * kWarp;
    if (at < chunks) cached[i] = x[at], cached_gains[i] = gains[at], cached_shifts[i] = shifts[at];
  }
  const auto for_each_chunk = [&](auto visit) {
    float values[Chunk::kSize];
#pragma unroll
    for (int i = 0; i < kCachedOctets; ++i) {
      if (lane + i * kWarp < chunks)
        cached[i].unpack(values), visit(lane + i * kWarp, values, cached_gains[i], cached_shifts[i]);
    }
#pragma unroll 1
    for (int at = lane + kCachedOctets * kWarp; at < chunks; at += kWarp)
      Chunk(x[at]).unpack(values), visit(at, values, gains[at], shifts[at]);
  };

  float sum = 0, squares = 0;
  for_each_chunk([&](int, auto& values, auto&, auto&) {
    for (float value : values) sum += value;
  });
  // A corrected product is as exact as a division, whose slow path would have the cached chunks spilled.
  const float total = lane_sum(sum), width = args.width, share = __fdividef(1, width);
  const float mean = fmaf(fmaf(-(total * share), width, total), share, total * share);
  for_each_chunk([&](int, auto& values, auto&, auto&) {
    for (float value : values) squares += (value - mean) * (value - mean);
  });
  const float rstd = rsqrtf(lane_sum(squares) * share + args.eps);

  for_each_chunk([&](int at, auto& values, Chunk its_gains, Chunk its_shifts) {
    float gain[Chunk::kSize], shift[Chunk::kSize];
    its_gains.unpack(gain), its_shifts.unpack(shift);
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) values[i] = (values[i] - mean) * rstd * gain[i] + shift[i];
    reinterpret_cast<Result*>(args.out)[row * chunks + at] = Result::pack(values);
  });
}

}  // namespace gpt2
