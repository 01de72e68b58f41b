// Four-bit weights as they are packed, and their dequantising in registers. gpt2block/core/int4.py has the format.
//
// A strip is 16 output columns, and runs along K without a gap, so one bulk copy loads any part of it. For each group
// it has a header, and then a brick for each K block of 64: two, or one in a short last group.
//
//   header   8 bytes for each r < 8: the scale and the biased zero point of column r, then those of column r + 8
//   brick    16 bytes for each lane: 16 inputs from 16 (lane mod 4) on, of column lane / 4, then of that column + 8
//
// A word has eight inputs. Nibbles i and i + 4 are inputs 2i and 2i + 1, so one mask takes out a pair.
#pragma once

#include "../common/math.cuh"

namespace gpt2::int4_weights {

constexpr int kGroup = 128, kBlockK = 64, kStripColumns = 16;
constexpr int kHeaderBytes = 64, kBrickBytes = 512, kGroupBytes = kHeaderBytes + 2 * kBrickBytes;

// Of a strip's first `inputs`.
__host__ __device__ constexpr int strip_bytes(int inputs) {
  return ceil_div(inputs, kGroup) * kHeaderBytes + inputs / kBlockK * kBrickBytes;
}
__host__ __device__ constexpr int header_offset(unsigned k_block) { return k_block / 2 * kGroupBytes; }
__host__ __device__ constexpr int brick_offset(unsigned k_block) {
  return header_offset(k_block) + kHeaderBytes + k_block % 2 * kBrickBytes;
}

// The bits of the least number whose last place counts ones. With a code in its mantissa, it is that number + the code.
constexpr uint32_t kBias = std::is_same_v<Operand, __half> ? 0x6400 : 0x4300;

using OperandPair = std::conditional_t<std::is_same_v<Operand, __half>, __half2, __nv_bfloat162>;

__device__ __forceinline__ OperandPair as_pair(uint32_t bits) { return reinterpret_cast<const OperandPair&>(bits); }

// The weights of a word. Under kFolded they are multiplied by a norm's `gamma`, which cannot go into the codes.
template <bool kFolded>
__device__ __forceinline__ Vec8<Operand> dequantised(uint32_t codes, uint32_t header, const Vec8<Operand>& gamma) {
  const OperandPair scale = as_pair(__byte_perm(header, 0, 0x1010)), zero = as_pair(__byte_perm(header, 0, 0x3232));
  Vec8<Operand> weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t biased;  // (codes & mask) | bias
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(codes >> 4 * i), "r"(kBias * 0x10001));
    OperandPair pair = __hmul2_rn(__hsub2_rn(as_pair(biased), zero), scale);
    if constexpr (kFolded) pair = __hmul2_rn(pair, as_pair(gamma.words[i]));
    weights.words[i] = reinterpret_cast<const uint32_t&>(pair);
  }
  return weights;
}

}  // namespace gpt2::int4_weights
