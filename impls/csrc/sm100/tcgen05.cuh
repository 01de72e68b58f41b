// Every instruction of these kernels that Hopper lacks: tensor memory, tcgen05.mma, and a CTA pair's TMA load.
//
// The tests give this header a second body, a software model that runs on Hopper, by naming it in GPT2_TCGEN05_MODEL.
#pragma once

#include "../ptx/warp.cuh"
#include "descriptors.cuh"

#ifdef GPT2_TCGEN05_MODEL
#include "../ptx/mma.cuh"
#include GPT2_TCGEN05_MODEL
#else

namespace gpt2::sm100 {

// Runs `text` in one lane of a converged warp, which is always the same one.
#define GPT2_ELECTED(text) "{ .reg .pred %%elected; elect.sync _|%%elected, 0xffffffff;\n@%%elected " text " }"
#define GPT2_SIXTEEN(constraint, r)                                                                                 \
  constraint(r[0]), constraint(r[1]), constraint(r[2]), constraint(r[3]), constraint(r[4]), constraint(r[5]),       \
      constraint(r[6]), constraint(r[7]), constraint(r[8]), constraint(r[9]), constraint(r[10]), constraint(r[11]), \
      constraint(r[12]), constraint(r[13]), constraint(r[14]), constraint(r[15])
#define GPT2_SIXTEEN_NAMES "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}"

// An SM's tensor core and tensor memory, as a member of a kernel's control block in shared memory. With kCtas = 2, the
// two CTAs of a cluster multiply together: each holds 128 rows of A and of the result and half of B, at equal offsets,
// and the even one issues. Whole, converged warps call everything but `load_box`.
template <int kCtas>
struct TensorCore {
  static constexpr bool kReallocatesRegisters = true;
  uint32_t base;

  // Takes every column, so addresses count from 0. They hold old data.
  __device__ __forceinline__ void allocate() {
    asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(ptx::shared_address(&base)),
                 "n"(kTmemColumns), "n"(kCtas)
                 : "memory");
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kCtas) : "memory");
  }

  __device__ __forceinline__ void deallocate() {
    asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(0), "n"(kTmemColumns), "n"(kCtas)
                 : "memory");
  }

  // d = a · b, added to d if `accumulate`. Asynchronous, and in order with the earlier ones into the same d.
  template <class T = Operand>
  __device__ __forceinline__ void mma(uint32_t d, SmemDescriptor a, SmemDescriptor b, uint32_t instruction,
                                      bool accumulate) {
#define GPT2_MMA(kind)                                                                                 \
  asm volatile("{ .reg .pred %%add; setp.ne.b32 %%add, %4, 0;\n" GPT2_ELECTED(                         \
                   "tcgen05.mma.cta_group::%5.kind::" kind " [%0], %1, %2, %3, %%add;") " }" ::"r"(d), \
               "l"(a.bits), "l"(b.bits), "r"(instruction), "r"(int(accumulate)), "n"(kCtas)            \
               : "memory")
    if constexpr (std::is_same_v<T, Fp8>) {
      GPT2_MMA("f8f6f4");
    } else {
      GPT2_MMA("f16");
    }
#undef GPT2_MMA
  }

  // The same with `a` in tensor memory.
  __device__ __forceinline__ void mma(uint32_t d, uint32_t a, SmemDescriptor b, uint32_t instruction, bool accumulate) {
    asm volatile("{ .reg .pred %%add; setp.ne.b32 %%add, %4, 0;\n" GPT2_ELECTED(
                     "tcgen05.mma.cta_group::%5.kind::f16 [%0], [%1], %2, %3, %%add;") " }" ::"r"(d),
                 "r"(a), "l"(b.bits), "r"(instruction), "r"(int(accumulate)), "n"(kCtas)
                 : "memory");
  }

  // One arrival on `barrier`, in each CTA of a pair, once all of this warp's earlier products are done.
  __device__ __forceinline__ void commit(ptx::Mbarrier& barrier) {
    if constexpr (kCtas == 1) {
      asm volatile(GPT2_ELECTED("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];")::"r"(
                       barrier.address())
                   : "memory");
    } else {
      asm volatile(GPT2_ELECTED("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster"
                                ".multicast::cluster.b64 [%0], %1;")::"r"(barrier.address()),
                   "h"(uint16_t(3))
                   : "memory");
    }
  }

  // 16 lanes by 2 kCount columns, in the layout of common/fragment.cuh.
  template <int kCount>
  __device__ __forceinline__ void load(float (&values)[kCount], uint32_t address) {
#pragma unroll
    for (int i = 0; i < kCount; i += 16) {
      asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 " GPT2_SIXTEEN_NAMES ", [%16];"
                   : GPT2_SIXTEEN("=f", (values + i))
                   : "r"(address + 2 * i)
                   : "memory");
    }
    asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
    ptx::fence_operand(values);
  }

  // The reverse, which is asynchronous until `wait_for_stores`.
  template <int kCount>
  __device__ __forceinline__ void store(uint32_t address, const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 16) {
      asm volatile("tcgen05.st.sync.aligned.16x256b.x4.b32 [%16], " GPT2_SIXTEEN_NAMES
                   ";" ::GPT2_SIXTEEN("f", (values + i)),
                   "r"(address + 2 * i)
                   : "memory");
    }
  }

  // The same for an A operand: accumulators that are packed in neighbouring pairs, and so take half the columns.
  template <int kCount>
  __device__ __forceinline__ void store_operand(uint32_t address, const uint32_t (&pairs)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 16) {
      asm volatile("tcgen05.st.sync.aligned.16x128b.x8.b32 [%16], " GPT2_SIXTEEN_NAMES
                   ";" ::GPT2_SIXTEEN("r", (pairs + i)),
                   "r"(address + 2 * i)
                   : "memory");
    }
  }

  __device__ __forceinline__ void wait_for_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

  // These order the instructions above against a barrier between threads.
  __device__ __forceinline__ void fence_before_sync() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  }
  __device__ __forceinline__ void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

  // Waits for a barrier that hands over columns or operands.
  __device__ __forceinline__ void acquire(ptx::Mbarrier& barrier, uint32_t parity) {
    barrier.wait(parity);
    fence_after_sync();
  }

  // A TMA load into this CTA, by one thread. In a pair, its bytes count on the even CTA's `full`. The last argument is
  // how many those are.
  __device__ __forceinline__ void load_box(uint32_t to, ptx::Mbarrier& full, const CUtensorMap& map, int column,
                                           int row, ptx::Eviction eviction, int) {
    if constexpr (kCtas == 1) {
      ptx::tma_load(to, full, map, column, row, eviction);
    } else {
      asm volatile(
          "cp.async.bulk.tensor.2d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
          "l"(&map), "r"(ptx::map_to_cta(full.address(), 0)), "r"(column), "r"(row), "l"(uint64_t(eviction))
          : "memory");
    }
  }
};

#undef GPT2_ELECTED
#undef GPT2_SIXTEEN
#undef GPT2_SIXTEEN_NAMES

}  // namespace gpt2::sm100

#endif
