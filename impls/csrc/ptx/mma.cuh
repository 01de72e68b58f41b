// ldmatrix and mma.sync, from sm_80 up.
//
// A 16 × 16 block of 16-bit values lives in four registers per lane, one for each 8 × 8 quarter. In a quarter, lane l
// holds row l / 4, columns 2 (l mod 4) and the next. Accumulators are spread the same way, in fp32.
#pragma once

#include "../common/math.cuh"

namespace gpt2::ptx {

struct MmaOperand {
  uint32_t quarters[4];
};

// Lanes 8i to 8i + 7 each name a 16-byte row of quarter i.
template <bool kTranspose>
__device__ __forceinline__ MmaOperand ldmatrix(const void* row) {
  const uint32_t address = __cvta_generic_to_shared(row);
  MmaOperand f;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.quarters[0]), "=r"(f.quarters[1]), "=r"(f.quarters[2]), "=r"(f.quarters[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.quarters[0]), "=r"(f.quarters[1]), "=r"(f.quarters[2]), "=r"(f.quarters[3])
                 : "r"(address)
                 : "memory");
  }
  return f;
}

#define GPT2_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
      : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]), "r"(b0), "r"(b1))

// acc += a · b for m16n8k16. This lane's accumulators are two columns of row l / 4 (`upper`) and of row l / 4 + 8
// (`lower`). The quarters of `a` run down, then across. `b0` and `b1` are the two halves of K, each indexed
// [column][k].
template <class T>
__device__ __forceinline__ void mma_sync(float* upper, float* lower, const MmaOperand& a, uint32_t b0, uint32_t b1) {
  static_assert(kIsBf16OrFp16<T>, "mma.sync takes bf16 or fp16 operands here.");
#if __CUDA_ARCH__ < 800  // a file that serves older cards too must build for them, and then launches other kernels
  __trap();
#else
  if constexpr (std::is_same_v<T, __half>) {
    GPT2_MMA("f16");
  } else {
    GPT2_MMA("bf16");
  }
#endif
}

#undef GPT2_MMA

}  // namespace gpt2::ptx
