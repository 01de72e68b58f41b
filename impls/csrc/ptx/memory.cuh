// Words that one CTA writes while another may be reading them. Each is either marked as pending or final.
#pragma once

#include "../fused/grid_counters.cuh"

namespace gpt2::hopper::decode {

// No conversion or arithmetic gives this NaN, in one 32-bit value or in two 16-bit ones.
constexpr uint32_t kPending = ~0u;

__device__ __forceinline__ void post(void* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ __forceinline__ void post(void* to, uint2 w) {
  asm volatile("st.relaxed.gpu.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(w.x), "r"(w.y) : "memory");
}

__device__ __forceinline__ void post(void* to, uint4 w) {
  asm volatile("st.relaxed.gpu.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w)
               : "memory");
}

__device__ __forceinline__ uint32_t highest_of(uint4 w) { return max(max(w.x, w.y), max(w.z, w.w)); }

__device__ __forceinline__ void peek(uint32_t& word, const void* from) {
  asm volatile("ld.relaxed.gpu.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
}

__device__ __forceinline__ void peek(uint4& w, const void* from) {
  asm volatile("ld.relaxed.gpu.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "l"(from)
               : "memory");
}

}  // namespace gpt2::hopper::decode
