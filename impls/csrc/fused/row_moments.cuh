// The kernel that takes the moments of whole rows, a warp each, for a folded LayerNorm whose input no epilogue of ours
// wrote.
#pragma once

#include "../common/epilogue_math.cuh"
#include "../common/launch.cuh"

namespace gpt2::fused {

constexpr int kMomentWarps = 8;

static __global__ void __launch_bounds__(kMomentWarps* kWarp)
    row_moments(const Operand* x, Moments* out, int rows, int width) {
  const int row = blockIdx.x * kMomentWarps + threadIdx.x / kWarp;
  const int vecs = width / 8;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (row >= rows) return;
  Moments moments = {};
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x % kWarp; first < vecs; first += kInFlight * kWarp) {
    Vec8<Operand> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kWarp;
      if (at < vecs) loaded[i] = reinterpret_cast<const Vec8<Operand>*>(x)[int64_t(row) * vecs + at];
    }
#pragma unroll
    for (const auto& vec : loaded) {
      float values[8];
      vec.unpack(values);
      moments.add(values);
    }
  }
  moments = moments.across_lanes<kWarp>();
  if (threadIdx.x % kWarp == 0) out[row] = moments;
}

inline cudaError_t take_moments(const Operand* x, Moments* out, int rows, int width, cudaStream_t stream) {
  return launch_spread<row_moments>({unsigned(ceil_div(rows, kMomentWarps)), kMomentWarps * kWarp, stream}, x, out,
                                    rows, width);
}

}  // namespace gpt2::fused
