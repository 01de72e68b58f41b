// Attention's epilogue: divides a thread's accumulators by their rows' sums, and stores them 16 bytes at a time.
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

// `row_sum` is over this lane's columns.
template <class Layout, class Blocks>
__device__ __forceinline__ void store_output(const float (&acc)[kHeadDim / 2], const float (&row_sum)[2],
                                             const AttentionParams& params, QueryTile tile, const Blocks& blocks) {
  const int quad_lane = threadIdx.x % 4;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float inverse = blocks.inverse_of(lane_sum<4>(row_sum[row]));
    const int query = tile.query<Layout>(row);
    Operand* out = params.out + ((int64_t(tile.batch) * params.seq + query) * params.heads + tile.head) * kHeadDim;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec8<Operand> vec;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = 16 * half + 4 * j + 2 * row;
        vec.words[j] = pack_pair<Operand>(acc[i] * inverse, acc[i + 1] * inverse);
      }
      transpose_in_quad(vec.words);
      if (query < params.seq) reinterpret_cast<Vec8<Operand>*>(out)[4 * half + quad_lane] = vec;
    }
  }
}

}  // namespace gpt2
