// Four-bit weights as they are packed. gpt2block/core/int4.py has the format.
//
// A strip is 16 output columns, and runs along K without a gap, so one bulk copy loads any part of it. Its pair r of
// neighbouring columns is rows r and r + 8 of an MMA. For each group it has a header, and then a brick for each K block
// of 64: two, or one in a short last group.
//
//   header   8 bytes for each pair: the scale and the biased zero point of one column, then those of the other
//   brick    four pieces of 16 bytes for each pair. Piece q has words q and q + 4 of one column, then of the other
//
// A word has eight inputs. Nibbles i and i + 4 are inputs 2i and 2i + 1, so one mask takes out both.
#pragma once

#include "../common/math.cuh"

namespace gpt2::int4_weights {

constexpr int kGroup = 128, kBlockK = 64, kStripColumns = 16;
constexpr int kHeaderBytes = 64, kBrickBytes = 512, kGroupBytes = kHeaderBytes + 2 * kBrickBytes;

// Of a strip's first `inputs`.
__host__ __device__ constexpr int strip_bytes(unsigned inputs) {
  return ceil_div(inputs, kGroup) * kHeaderBytes + inputs / kBlockK * kBrickBytes;
}

// Within a group. The swizzle keeps a warp's reads on different banks, whether its quads read one piece or four.
__host__ __device__ constexpr int header_offset(unsigned pair) { return 8 * pair; }
__host__ __device__ constexpr int piece_offset(unsigned k_block, unsigned pair, unsigned piece) {
  return kHeaderBytes + k_block * kBrickBytes + (8 * piece + (pair ^ 2 * piece)) * 16;
}

// A number, 64 or 128, whose bit kCodePlace counts ones. With a code there in its mantissa, it is that number + the
// code.
constexpr bool kIsFp16 = std::is_same_v<Operand, __half>;
constexpr uint32_t kBias = kIsFp16 ? 0x5400 : 0x4300, kCodePlace = kIsFp16 ? 4 : 0;

// Inputs 2 index and the next of a word, each as kBias + its code.
__device__ __forceinline__ uint32_t biased_codes(uint32_t word, unsigned index) {
  const uint32_t shifted = kCodePlace ? __funnelshift_r(word, word, 4 * index - kCodePlace) : word >> 4 * index;
  uint32_t pair;  // (shifted & mask) | bias
  asm("lop3.b32 %0, %1, %2, %3, 0xea;"
      : "=r"(pair)
      : "r"(shifted), "n"(0x000f000f << kCodePlace), "r"(kBias * 0x10001));
  return pair;
}

using OperandPair = std::conditional_t<kIsFp16, __half2, __nv_bfloat162>;

// Of two pairs of operands.
__device__ __forceinline__ uint32_t product(uint32_t a, uint32_t b) {
  const OperandPair pair = __hmul2_rn(reinterpret_cast<OperandPair&>(a), reinterpret_cast<OperandPair&>(b));
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ uint32_t difference(uint32_t a, uint32_t b) {
  const OperandPair pair = __hsub2_rn(reinterpret_cast<OperandPair&>(a), reinterpret_cast<OperandPair&>(b));
  return reinterpret_cast<const uint32_t&>(pair);
}

}  // namespace gpt2::int4_weights
