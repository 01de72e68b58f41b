// Wrappers for wgmma, which only sm_90a has: 64 x N x 16, asynchronous, with fp32 accumulators in registers.
//
// Accumulator i of lane l in warp w of the warpgroup is row 16w + l/4 + 8((i/2) mod 2), column 8(i/4) + 2(l mod 4) + i
// mod 2. Accumulators 8j to 8j+7, packed in pairs, have the layout of the A operand for K step j of a following wgmma.
#pragma once

#include "../common/tensor_map.cuh"
#include "../ptx/warp.cuh"

namespace gpt2::sm90 {

constexpr int kWgmmaM = 64, kWgmmaK = 16;

// Describes a TMA box in shared memory: 128-byte swizzle, 1024 bytes from one group of eight rows to the next.
struct SmemDescriptor {
  uint64_t bits;

  __device__ __forceinline__ explicit SmemDescriptor(uint32_t address, int byte_offset = 0)
      : bits(0x4000004000000000ull | (((address & 0x3ffff) >> 4) + (byte_offset >> 4))) {}
};

// Bytes from one K step of 16 to the next, when K runs along a box's rows (K-major) and when it runs down them
// (MN-major).
constexpr int kKMajorStep = kWgmmaK * 2;
constexpr int kMnMajorStep = kWgmmaK * kBoxRowBytes;

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once at most kPending of the committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

static_assert(kIsBf16OrFp16<Operand>, "These wgmma wrappers take bf16 or fp16 operands.");
#if GPT2_MATMUL == GPT2_BF16 || ((GPT2_MATMUL == GPT2_FP8 || GPT2_MATMUL == GPT2_INT4) && GPT2_DTYPE == GPT2_BF16)
#define GPT2_TYPES "f32.bf16.bf16"
#else
#define GPT2_TYPES "f32.f16.f16"
#endif

// PTX wants every accumulator spelled out. The descriptors come first, so that the numbering is the same for every N.
// clang-format off
#define GPT2_NAMES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define GPT2_NAMES_64 GPT2_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define GPT2_NAMES_96 GPT2_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define GPT2_NAMES_128 GPT2_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define GPT2_NAMES_160 GPT2_NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define GPT2_NAMES_192 GPT2_NAMES_160 ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define GPT2_NAMES_224 GPT2_NAMES_192 ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113"
#define GPT2_NAMES_256 GPT2_NAMES_224 ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define GPT2_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define GPT2_SIXTEEN(i) GPT2_FOUR(i), GPT2_FOUR(i + 4), GPT2_FOUR(i + 8), GPT2_FOUR(i + 12)
#define GPT2_BIND_32 GPT2_SIXTEEN(0)
#define GPT2_BIND_64 GPT2_BIND_32, GPT2_SIXTEEN(16)
#define GPT2_BIND_96 GPT2_BIND_64, GPT2_SIXTEEN(32)
#define GPT2_BIND_128 GPT2_BIND_96, GPT2_SIXTEEN(48)
#define GPT2_BIND_160 GPT2_BIND_128, GPT2_SIXTEEN(64)
#define GPT2_BIND_192 GPT2_BIND_160, GPT2_SIXTEEN(80)
#define GPT2_BIND_224 GPT2_BIND_192, GPT2_SIXTEEN(96)
#define GPT2_BIND_256 GPT2_BIND_224, GPT2_SIXTEEN(112)

// d = a * b^T over 32 bytes of K, added to d if kAccumulate. Both operands are K-major in shared memory.
#define GPT2_WGMMA(N, TYPES, REST)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" GPT2_NAMES_##N "}, %0, %1, " REST ";" \
               : "+l"(a.bits), "+l"(b.bits), GPT2_BIND_##N : "n"(int(kAccumulate)))
#define GPT2_DEFINE_WGMMA(N, ACCUMULATE)                                                             \
  template <bool kAccumulate = true, class T = Operand>                                              \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], SmemDescriptor a, SmemDescriptor b) {     \
    if constexpr (std::is_same_v<T, Fp8>) {                                                          \
      GPT2_WGMMA(N, "k32.f32.e4m3.e4m3", ACCUMULATE ", 1, 1");                                       \
    } else {                                                                                         \
      GPT2_WGMMA(N, "k16." GPT2_TYPES, ACCUMULATE ", 1, 1, 0, 0");                                   \
    }                                                                                                \
  }
GPT2_DEFINE_WGMMA(32, "%18")
GPT2_DEFINE_WGMMA(64, "%34")
GPT2_DEFINE_WGMMA(96, "%50")
GPT2_DEFINE_WGMMA(128, "%66")
GPT2_DEFINE_WGMMA(160, "%82")
GPT2_DEFINE_WGMMA(192, "%98")
GPT2_DEFINE_WGMMA(224, "%114")
GPT2_DEFINE_WGMMA(256, "%130")

// d += a * b, 64 columns wide, with `a` in registers and `b` MN-major in shared memory.
__device__ __forceinline__ void wgmma_from_registers(float* d, const uint32_t* a, SmemDescriptor b) {
  uint64_t unused = 0;  // keeps the accumulators' numbers
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16." GPT2_TYPES
               " {" GPT2_NAMES_64 "}, {%34, %35, %36, %37}, %0, 1, 1, 1, 1;"
               : "+l"(b.bits), "+l"(unused), GPT2_BIND_64 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

// d += a * b^T, with `a` in registers and `b` K-major in shared memory.
#define GPT2_DEFINE_WGMMA_FROM_REGISTERS(N, A)                                                                  \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], SmemDescriptor b) {          \
    uint64_t unused = 0;                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16." GPT2_TYPES                                       \
                 " {" GPT2_NAMES_##N "}, {" A "}, %0, 1, 1, 1, 0;"                                              \
                 : "+l"(b.bits), "+l"(unused), GPT2_BIND_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));     \
  }
GPT2_DEFINE_WGMMA_FROM_REGISTERS(32, "%18, %19, %20, %21")
GPT2_DEFINE_WGMMA_FROM_REGISTERS(64, "%34, %35, %36, %37")
GPT2_DEFINE_WGMMA_FROM_REGISTERS(96, "%50, %51, %52, %53")
GPT2_DEFINE_WGMMA_FROM_REGISTERS(128, "%66, %67, %68, %69")
GPT2_DEFINE_WGMMA_FROM_REGISTERS(160, "%82, %83, %84, %85")
GPT2_DEFINE_WGMMA_FROM_REGISTERS(192, "%98, %99, %100, %101")
GPT2_DEFINE_WGMMA_FROM_REGISTERS(224, "%114, %115, %116, %117")
GPT2_DEFINE_WGMMA_FROM_REGISTERS(256, "%130, %131, %132, %133")
// clang-format on

}  // namespace gpt2::sm90
