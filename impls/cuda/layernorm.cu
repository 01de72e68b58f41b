// LayerNorm for every card and storage type: a warp per row, 16-byte accesses, statistics in fp32.
//
// A warp keeps the first kCachedOctets * 256 elements of its row in registers, which covers every GPT-2, so the row is
// read once. Longer rows read their tail again for each pass. The variance is taken about the mean, not as a
// difference of moments, so rows with a large mean lose nothing. Widths must be multiples of 8.
#include "common/launch.cuh"
#include "common/math.cuh"

#ifndef WARPS
#define WARPS 4
#endif

namespace gpt2 {

template <int kCachedOctets>
__global__ void __launch_bounds__(WARPS* kWarp) layernorm_rows(const LayernormArgs args) {
  using Chunk = Octet<Storage>;
  const int lane = threadIdx.x % kWarp, chunks = args.width / Chunk::kSize;
  const int64_t row = int64_t(blockIdx.x) * WARPS + threadIdx.x / kWarp;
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
    reinterpret_cast<Chunk*>(args.out)[row * chunks + at] = Chunk::pack(values);
  });
}

}  // namespace gpt2

extern "C" int layernorm(const LayernormArgs* args) {
  using namespace gpt2;
  const Launch how = {unsigned(ceil_div(args->rows, WARPS)), WARPS * kWarp, args->call.stream};
  return args->width <= 1024 ? launch<layernorm_rows<4>>(how, *args) : launch<layernorm_rows<7>>(how, *args);
}
