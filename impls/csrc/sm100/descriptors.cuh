// What a tcgen05.mma is told about its operands: addresses in tensor memory, and the two kinds of descriptor.
#pragma once

#include "../common/tensor_map.cuh"

namespace gpt2::sm100 {

// Tensor memory has 128 lanes of 512 32-bit columns. Row r of a product is lane r, and warp w of a CTA reaches only the
// 32 lanes from 32 (w mod 4) on.
constexpr int kTmemLanes = 128, kTmemColumns = 512;
constexpr int kMmaK = 16;

__host__ __device__ constexpr uint32_t tmem_address(int lane, int column) { return lane << 16 | column; }

// Describes a TMA box in shared memory: 128-byte swizzle, 1024 bytes from one group of eight rows to the next. It
// serves an MN-major operand too, while that is one box wide.
struct SmemDescriptor {
  static constexpr uint64_t kLayout = uint64_t(1024 >> 4) << 32 | uint64_t(1) << 46 | uint64_t(2) << 61;
  uint64_t bits;

  __device__ __forceinline__ explicit SmemDescriptor(uint32_t address, int byte_offset = 0)
      : bits(kLayout | (((address & 0x3ffff) >> 4) + (byte_offset >> 4))) {}
};

// From one K step of 16 to the next: bytes along a box's rows (K-major) or down them (MN-major), and columns of an
// operand in tensor memory, which holds two values in each.
constexpr int kKMajorStep = kMmaK * sizeof(Operand);
constexpr int kMnMajorStep = kMmaK * kBoxRowBytes;
constexpr int kTmemStep = kMmaK / 2;

enum class Major : uint32_t { kK, kMn };

// The instruction descriptor of an m × n product over 32 bytes of K, with fp32 accumulators and a K-major A.
template <class T = Operand>
__host__ __device__ constexpr uint32_t instruction_descriptor(int m, int n, Major b_major = Major::kK) {
  static_assert(kIsBf16OrFp16<T> || std::is_same_v<T, Fp8>, "The operands must be bf16, fp16 or e4m3.");
  constexpr uint32_t kFp32 = 1, kType = std::is_same_v<T, __nv_bfloat16>;  // fp16 and e4m3 are 0, each in its kind
  return kFp32 << 4 | kType << 7 | kType << 10 | uint32_t(b_major) << 16 | n / 8 << 17 | m / 16 << 24;
}

}  // namespace gpt2::sm100
