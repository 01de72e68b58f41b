// What warp specialisation needs: electing a lane, named barriers, register reallocation and compiler fences.
#pragma once

#include "../common/math.cuh"

namespace gpt2::ptx {

// The shuffle tells the compiler that the value is the same across the warp, so descriptors stay in uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred %%elected; elect.sync _|%%elected, 0xffffffff; selp.b32 %0, 1, 0, %%elected; }"
               : "=r"(elected));
  return elected;
}

// Named barriers, which synchronise only some warps of a CTA. Barrier 0 is __syncthreads.
__device__ __forceinline__ void named_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Moves registers between warpgroups: each thread of the calling warpgroup ends up with kRegisters.
template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving its own reads and writes of these registers across an asynchronous MMA that uses them.
template <int kCount>
__device__ __forceinline__ void fence_operand(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void fence_operand(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Makes the compiler compute these values here, and not where they are first used.
template <class... Values>
__device__ __forceinline__ void materialise(Values&... values) {
  const auto one = [](auto& value) {
    using Value = std::remove_reference_t<decltype(value)>;
    if constexpr (std::is_pointer_v<Value>) {
      asm volatile("" : "+l"(value));
    } else if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(value));
    } else {
      asm volatile("" : "+r"(value));
    }
  };
  (one(values), ...);
}

}  // namespace gpt2::ptx
