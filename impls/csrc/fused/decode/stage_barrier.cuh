// How the CTAs of one stage wait for those of the stage before: a word in the call's workspace.
//
// The workspace holds arbitrary data, so the launch's first CTA arms each gate with a key that leftovers cannot be
// expected to hold. Producers count themselves in below the key. So do consumers once they are through, and the last
// of those erases the key. Nothing needs a reset between launches, and two streams share nothing.
//
// A fence between a producer's results and its count would double a stage's time. So a producer that has to wait anyway
// first marks its results as pending, and has its fence then. The count then says only that the marks can be seen and
// that the results are near: a consumer reads again whatever it finds still marked.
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
  static constexpr int kArrivingThread =
      kCtaThreads - 1;  // counts a producer in, and is in a warp that stores no results
  Counter* counter;
  int producers, consumers;

  __device__ __forceinline__ void init() const {
    if (threadIdx.x == 0) set(kKey);
  }

  __device__ __forceinline__ void wait() const {
    if (threadIdx.x == 0) acquire_when([&] { return count(counter->load()) >= producers; });
    __syncthreads();
  }

  // A producer, after the stores that must be seen before its count: its marks, or its results.
  __device__ __forceinline__ void release() const {
    __syncthreads();
    if (threadIdx.x != kArrivingThread) return;
    const unsigned long long seen = counter->load();  // travels while the fence waits for the stores
    ptx::fence_acq_rel();
    if (count(seen) < 0) acquire_when([&] { return count(counter->load()) >= 0; });
  }

  __device__ __forceinline__ void arrive() const {
    if (threadIdx.x == kArrivingThread) atomicAdd(&counter->value, 1);
  }

  // A consumer, any time after `await`.
  __device__ __forceinline__ void depart() const {
    if (threadIdx.x == 0 && count(atomicAdd(&counter->value, 1)) == producers + consumers - 1) set(0);
  }

 private:
  // Negative until the gate is armed.
  __device__ __forceinline__ static int count(unsigned long long word) {
    return (word ^ kKey) >> kCountBits ? -1 : int(word ^ kKey);
  }

  __device__ __forceinline__ void set(unsigned long long word) const {
    asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(counter), "l"(word) : "memory");
  }
};

}  // namespace gpt2::fused::decode
