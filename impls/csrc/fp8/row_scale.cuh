// Chooses a row's FP8 scale.
//
// Whichever code stands for the row's largest value, that value is exact. A few outlying features carry most of a row's
// error, so of four such codes this takes the one that best rounds the largest value of each lane.
#pragma once

#include "../common/math.cuh"

namespace gpt2 {

struct RowScale {
  // Called by a warp, with each lane's largest magnitude. Stores the scale, and gives its inverse. An infinity makes
  // that 0, and so its own code NaN.
  __device__ __forceinline__ static float store(float largest, float* to) {
    constexpr float kTopCodes[] = {448, 416, 352, 240}, kSmallestScale = 0x1p-40f;  // as in gpt2block/core/fp8.py
    constexpr unsigned kDroppedBits = (1 << 20) - 1;                                // of fp32's mantissa
    const float row_largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
    const float share = __fdividef(largest, row_largest);
    unsigned least = ~0u;
    float factor = 0;
#pragma unroll
    for (const float top : kTopCodes) {
      const float code = __uint_as_float((__float_as_uint(share * top) + kDroppedBits / 2) & ~kDroppedBits);
      const float error = code * (1 / top) - share;
      const unsigned squares = __reduce_add_sync(kAllLanes, unsigned(error * error * 0x1p30f));  // takes only integers
      if (squares < least) factor = 1 / top;
      least = min(least, squares);
    }
    const float scale = fmaxf(row_largest * factor, kSmallestScale);
    if (threadIdx.x % kWarp == 0) *to = scale;
    return __fdividef(1, scale);
  }
};

}  // namespace gpt2
