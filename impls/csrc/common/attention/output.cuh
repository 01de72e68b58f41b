// Attention's epilogue: divides a thread's accumulators by their rows' sums, and stores eight at a time.
#pragma once

#include "keys.cuh"

namespace gpt2 {

// Word j of lane l becomes word l of lane j, which leaves each lane with eight neighbouring columns.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
  }
}

#if GPT2_MATMUL == GPT2_FP8
// Adding 0 · x turns an infinity into NaN, where it would saturate. Only an fp16 value that has overflowed gives one.
__device__ __forceinline__ uint32_t packed_outputs(float low, float high) {
  return pack_codes(fmaf(0, low, low), fmaf(0, high, high));
}
__device__ __forceinline__ Vec8<Fp8> vec_of(const uint32_t (&p)[4]) { return {p[0] | p[1] << 16, p[2] | p[3] << 16}; }
#else
__device__ __forceinline__ uint32_t packed_outputs(float low, float high) { return pack_pair<Operand>(low, high); }
__device__ __forceinline__ Vec8<Operand> vec_of(const uint32_t (&p)[4]) { return {p[0], p[1], p[2], p[3]}; }
#endif

// `row_sum` is over this lane's columns.
template <class Layout, class Blocks>
__device__ __forceinline__ void store_output(const float (&acc)[kHeadDim / 2], const float (&row_sum)[2],
                                             const AttentionParams& params, QueryTile tile, const Blocks& blocks) {
  const int quad_lane = threadIdx.x % 4;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float inverse = blocks.inverse_of(lane_sum<4>(row_sum[row]));
    if constexpr (kLinearInFp8) inverse *= __fdividef(1, *params.out_scale);
    const int query = tile.query<Layout>(row);
    LinearOperand* out =
        params.out + ((int64_t(tile.batch) * params.seq + query) * params.heads + tile.head) * kHeadDim;
#pragma unroll
    for (int part = 0; part < kHeadDim / 32; ++part) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = 16 * part + 4 * j + 2 * row;
        pairs[j] = packed_outputs(acc[i] * inverse, acc[i + 1] * inverse);
      }
      transpose_in_quad(pairs);
      if (query < params.seq) reinterpret_cast<Vec8<LinearOperand>*>(out)[4 * part + quad_lane] = vec_of(pairs);
    }
  }
}

}  // namespace gpt2
