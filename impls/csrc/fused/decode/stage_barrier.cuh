// The barrier between two stages of decode: one word in the call's workspace, on which the CTAs of one stage
// (consumers) wait for those of the stage before (producers).
//
// The workspace is uninitialised, so the launch's first CTA writes a key into the word's high bits. Producers count
// their arrivals in the low bits. So do consumers once they are through, and the last of those erases the key. Nothing
// needs a reset between launches, and two streams share nothing.
//
// A fence between a producer's results and its arrival would double a stage's time. So a producer that has to wait
// anyway first fills its outputs with a sentinel, kPending, and runs its fence then. Its arrival says only that the
// sentinels are visible and that the results will follow soon: a consumer reloads any value that is still pending.
#pragma once

#include "../counter.cuh"

namespace gpt2::fused::decode {

constexpr int kCtaWarps = 8;
constexpr int kCtaThreads = kCtaWarps * kWarp;

// No conversion or arithmetic gives this NaN, in one 32-bit value or in two 16-bit ones.
constexpr uint32_t kPending = ~0u;

__device__ __forceinline__ uint32_t max_word(uint4 w) { return max(max(w.x, w.y), max(w.z, w.w)); }

// Every thread of a CTA makes each call.
struct StageBarrier {
  static constexpr int kCountBits = 20;
  static constexpr unsigned long long kKey = kInitKey << kCountBits;
  // Arrives for a producer. Its warp stores no results.
  static constexpr int kArrivingThread = kCtaThreads - 1;
  Counter* counter;
  int producers, consumers;

  __device__ __forceinline__ void init() const {
    if (threadIdx.x == 0) set(kKey);
  }

  __device__ __forceinline__ void wait() const {
    if (threadIdx.x == 0) acquire_when([&] { return count(counter->load()) >= producers; });
    __syncthreads();
  }

  // Called by a producer after the stores that must be visible before it arrives: its sentinels, or its results.
  __device__ __forceinline__ void release() const {
    __syncthreads();
    if (threadIdx.x != kArrivingThread) return;
    const unsigned long long seen = counter->load();  // in flight while the fence waits for the stores
    ptx::fence_acq_rel();
    if (count(seen) < 0) acquire_when([&] { return count(counter->load()) >= 0; });
  }

  __device__ __forceinline__ void arrive() const {
    if (threadIdx.x == kArrivingThread) atomicAdd(&counter->value, 1);
  }

  // Called by a consumer, any time after `wait`.
  __device__ __forceinline__ void depart() const {
    if (threadIdx.x == 0 && count(atomicAdd(&counter->value, 1)) == producers + consumers - 1) set(0);
  }

 private:
  // Negative until `init` has written the key.
  __device__ __forceinline__ static int count(unsigned long long word) {
    return (word ^ kKey) >> kCountBits ? -1 : int(word ^ kKey);
  }

  __device__ __forceinline__ void set(unsigned long long word) const {
    asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(counter), "l"(word) : "memory");
  }
};

}  // namespace gpt2::fused::decode
