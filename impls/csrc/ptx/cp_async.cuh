// cp.async: 16-byte copies from global to shared memory that overlap the arithmetic.
//
// Before sm_80 the copy goes through registers and has finished on return, so the same sequence of commit, wait and
// barrier is right on every card.
#pragma once

#include <cstdint>

namespace gpt2::ptx {

// Writes zeros, and reads nothing, unless `valid`.
__device__ __forceinline__ void cp_async(void* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
               "l"(from), "r"(valid ? 16 : 0)
               : "memory");
#else
  uint4 chunk = {};
  if (valid) chunk = *static_cast<const uint4*>(from);
  *static_cast<uint4*>(to) = chunk;
#endif
}

// Closes a group: this thread's copies since the last call.
__device__ __forceinline__ void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's latest kInFlight groups.
template <int kInFlight>
__device__ __forceinline__ void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
#endif
}

// The same, then for the CTA. So every thread's copies are visible afterwards,
// and every thread has finished with what it read before.
template <int kInFlight>
__device__ __forceinline__ void cp_async_wait_and_sync() {
  cp_async_wait<kInFlight>();
  __syncthreads();
}

}  // namespace gpt2::ptx
