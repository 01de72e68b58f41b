// Arithmetic and conversions that every architecture shares.
#pragma once

#include <gpt2block.h>

#include <type_traits>

namespace gpt2 {

constexpr int kWarp = 32;
[[maybe_unused]] constexpr int kWarpgroup = 4 * kWarp;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr float kLog2e = 1.4426950408889634f;
// A softmax's maximum over no key. It is finite, so that two of them differ by zero and not by NaN.
[[maybe_unused]] constexpr float kEmptyMax = -0x1p127f;

template <class A, class B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
__host__ __device__ constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

template <class T>
constexpr bool kIsBf16OrFp16 = std::is_same_v<T, __nv_bfloat16> || std::is_same_v<T, __half>;

// An e4m3 code. gpt2block/core/fp8.py says what its scale is.
struct Fp8 {
  uint8_t bits;
};

// What the linear layers multiply.
#if GPT2_MATMUL == GPT2_FP8
using LinearOperand = Fp8;
#else
using LinearOperand = Operand;
#endif
[[maybe_unused]] constexpr bool kLinearInFp8 = std::is_same_v<LinearOperand, Fp8>;
#define GPT2_INT4_WEIGHTS (GPT2_MATMUL == GPT2_INT4)  // which are widened to that type

// Two floats as a pair of 16-bit values in one register, `low` first in memory.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  static_assert(kIsBf16OrFp16<T>, "A pair holds bf16 or fp16 values.");
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  static_assert(kIsBf16OrFp16<T>, "A pair holds bf16 or fp16 values.");
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

// Eight neighbouring elements, moved 16 bytes at a time.
template <class T>
struct alignas(16) Vec8 {
  static_assert(kIsBf16OrFp16<T> || std::is_same_v<T, float>, "Vec8 holds bf16, fp16 or fp32 values.");
  static constexpr int kSize = 8;
  uint32_t words[sizeof(T) * kSize / 4];

  __device__ __forceinline__ void unpack(float (&values)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      float2 pair;
      if constexpr (sizeof(T) == 4) {
        pair = {__uint_as_float(words[i]), __uint_as_float(words[i + 1])};
      } else {
        pair = unpack_pair<T>(words[i / 2]);
      }
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  __device__ __forceinline__ static Vec8 pack(const float (&values)[kSize]) {
    Vec8 vec;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      if constexpr (sizeof(T) == 4) {
        vec.words[i] = __float_as_uint(values[i]);
        vec.words[i + 1] = __float_as_uint(values[i + 1]);
      } else {
        vec.words[i / 2] = pack_pair<T>(values[i], values[i + 1]);
      }
    }
    return vec;
  }
};

// Two codes, `low` first in memory. A NaN stays one, and an infinity saturates.
__device__ __forceinline__ uint32_t pack_codes(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

template <>
struct alignas(8) Vec8<Fp8> {
  static constexpr int kSize = 8;
  uint32_t words[2];

  __device__ __forceinline__ static Vec8 pack(const float (&v)[kSize]) {
    return {pack_codes(v[0], v[1]) | pack_codes(v[2], v[3]) << 16, pack_codes(v[4], v[5]) | pack_codes(v[6], v[7])
                                                                                                << 16};
  }
};

// Over each aligned group of kLanes lanes; every lane gets its group's result.
template <int kLanes = kWarp>
__device__ __forceinline__ float lane_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = kWarp>
__device__ __forceinline__ float lane_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float swiglu(float gate, float up) {
  return __fdividef(gate, 1 + fast_exp2(-kLog2e * gate)) * up;
}

// GPT-2's tanh GELU. The hardware's tanh is good to 2^-11, which a 16-bit result hides and fp32 does not.
template <bool kExact = false>
__device__ __forceinline__ float gelu(float x) {
  constexpr float kLinear = 0.7978845608028654f;
  constexpr float kCubic = kLinear * 0.044715f;
  const float argument = x * fmaf(x * x, kCubic, kLinear);
  const float half = 0.5f * x;
  float t;
  if constexpr (kExact) {
    t = tanhf(argument);
  } else {
    asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(argument));
  }
  return fmaf(half, t, half);
}

}  // namespace gpt2
