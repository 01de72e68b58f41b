// Loads, stores and fences whose exact form matters: width, predication, caching or memory order.
#pragma once

#include "../common/math.cuh"

namespace gpt2::ptx {

// L2's eviction policies, as `createpolicy` encodes them.
enum class Eviction : uint64_t { kNormal = 0x1000'0000'0000'0000, kFirst = 0x12f0'0000'0000'0000 };

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ __forceinline__ Vec8<Operand> load_shared(uint32_t address) {
  Vec8<Operand> vec;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vec.words[0]), "=r"(vec.words[1]), "=r"(vec.words[2]), "=r"(vec.words[3])
               : "r"(address));
  return vec;
}

__device__ __forceinline__ float2 load_shared_pair(uint32_t address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
  return pair;
}

__device__ __forceinline__ void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, float2 pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(pair.x), "f"(pair.y) : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, float4 four) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(four.x), "f"(four.y), "f"(four.z),
               "f"(four.w)
               : "memory");
}

// In PTX because nvcc sometimes splits a vector assignment into 4-byte stores.
__device__ __forceinline__ void store_global(void* to, const uint32_t* words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3])
               : "memory");
}

// Predicated vector accesses, for where an `if` would become a branch. A load that is not wanted gives zeros.
__device__ __forceinline__ void store_if(bool wanted, void* to, const uint32_t (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(wanted)),
               "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, void* to, const uint32_t (&words)[2]) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
               "l"(to), "r"(words[0]), "r"(words[1])
               : "memory");
}

template <class T>
__device__ __forceinline__ Vec8<T> load_if(bool wanted, const T* from) {
  Vec8<T> vec = {};
  static_assert(sizeof(vec) == 16, "One predicated load moves 16 bytes.");
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(vec.words[0]), "+r"(vec.words[1]), "+r"(vec.words[2]), "+r"(vec.words[3])
               : "r"(int(wanted)), "l"(from));
  return vec;
}

// The same without allocating in L1, for data that is read once. `volatile` keeps the load on its side of any wait.
// This form leaves `vec` as it is unless the load is wanted.
__device__ __forceinline__ void load_streaming_if(bool wanted, Vec8<Operand>& vec, const Operand* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(vec.words[0]), "+r"(vec.words[1]), "+r"(vec.words[2]), "+r"(vec.words[3])
               : "r"(int(wanted)), "l"(from));
}

__device__ __forceinline__ Vec8<Operand> load_streaming_if(bool wanted, const Operand* from) {
  Vec8<Operand> vec = {};
  load_streaming_if(wanted, vec, from);
  return vec;
}

__device__ __forceinline__ Vec8<Operand> load_streaming(const Operand* from) {
  Vec8<Operand> vec;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vec.words[0]), "=r"(vec.words[1]), "=r"(vec.words[2]), "=r"(vec.words[3])
               : "l"(from));
  return vec;
}

// For data that L2 need not keep either. A miss fetches the whole line.
__device__ __forceinline__ void load_evict_first_if(bool wanted, Vec8<Operand>& vec, const Operand* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%5], %6; }"
      : "+r"(vec.words[0]), "+r"(vec.words[1]), "+r"(vec.words[2]), "+r"(vec.words[3])
      : "r"(int(wanted)), "l"(from), "l"(uint64_t(Eviction::kFirst)));
}

__device__ __forceinline__ void load_evict_first_if(bool wanted, Vec8<Fp8>& vec, const Fp8* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v2.b32 {%0, %1}, [%3], %4; }"
      : "+r"(vec.words[0]), "+r"(vec.words[1])
      : "r"(int(wanted)), "l"(from), "l"(uint64_t(Eviction::kFirst)));
}

__device__ __forceinline__ void prefetch_line_to_l2(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// One word from L2, whatever L1 holds.
template <class Word>
__device__ __forceinline__ void load_word_if(bool wanted, Word& word, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.cg.b32 %0, [%2]; }"
               : "+r"(word)
               : "r"(int(wanted)), "l"(from));
}

// Through an address that the compiler has lost track of, such as one that was materialised.
__device__ __forceinline__ void store_word(void* to, uint32_t word) {
  asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ __forceinline__ void store_half_word(void* to, uint32_t word) {
  asm volatile("st.global.b16 [%0], %1;" ::"l"(to), "h"(uint16_t(word)) : "memory");
}

// Relaxed accesses at GPU scope, for words that one CTA writes while another may be reading them.
__device__ __forceinline__ void store_relaxed(void* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ __forceinline__ void store_relaxed(void* to, uint2 w) {
  asm volatile("st.relaxed.gpu.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(w.x), "r"(w.y) : "memory");
}

__device__ __forceinline__ void store_relaxed(void* to, uint4 w) {
  asm volatile("st.relaxed.gpu.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w)
               : "memory");
}

__device__ __forceinline__ void load_relaxed(uint32_t& word, const void* from) {
  asm volatile("ld.relaxed.gpu.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
}

__device__ __forceinline__ void load_relaxed(uint4& w, const void* from) {
  asm volatile("ld.relaxed.gpu.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "l"(from)
               : "memory");
}

__device__ __forceinline__ void fence_acq_rel() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// CUDA 12.6 has no fence that only acquires, so it gets the stronger one.
__device__ __forceinline__ void fence_acquire() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  fence_acq_rel();
#endif
}

// Order ordinary accesses against TMA's, which go through the async proxy.
__device__ __forceinline__ void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ __forceinline__ void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace gpt2::ptx
