// RoPE's arithmetic, for the operator and for qkv's epilogue.
#pragma once

#include "math.cuh"

namespace gpt2 {

// Python mirrors this struct with ctypes. Without `given`, a row's tokens count on from its `past`, or from 0.
struct TokenPositions {
  const int32_t *given, *past;
  int32_t seq;

  // After pdl_wait. It has no branch, so that several calls share the division's reciprocal and overlap their loads.
  __device__ __forceinline__ float of(unsigned token) const {
    const unsigned row = token / seq;
    const int32_t* counts = given ? given : past;
    const int loaded = counts ? counts[given ? token : row] : 0;
    return loaded + int(given ? 0 : token - row * seq);
  }
};

struct Rotation {
  float cos, sin;

  // The hardware's sine and cosine are good to 2^-21 within half a turn, so whole turns are taken off first. 2π comes
  // in two parts for that (Cody-Waite).
  __device__ __forceinline__ Rotation(float position, float frequency, float scale) {
    constexpr double kTurn = 6.283185307179586;
    constexpr float kHigh = kTurn, kLow = kTurn - kHigh;
    constexpr float kRounder = 0x1.8p23f;                // adding it rounds to a whole number
    const float angle = __fmul_rn(position, frequency);  // rounded, as Hugging Face's is
    const float turns = __fsub_rn(fmaf(angle, 1 / kTurn, kRounder), kRounder);
    const float rest = fmaf(turns, -kLow, fmaf(turns, -kHigh, angle));
    cos = scale * __cosf(rest);
    sin = scale * __sinf(rest);
  }

  // Of a feature in a head's first half, and its partner in the second.
  __device__ __forceinline__ float2 of(float first, float second) const {
    return {first * cos - second * sin, second * cos + first * sin};
  }
};

}  // namespace gpt2
