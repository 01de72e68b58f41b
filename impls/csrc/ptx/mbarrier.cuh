// mbarriers, and the accesses to another CTA's shared memory (DSMEM) that signal them. From sm_90 up.
#pragma once

#include "memory.cuh"

namespace gpt2::ptx {

// The same shared-memory address in another CTA of the cluster.
__device__ __forceinline__ uint32_t map_to_cta(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// A phase completes when `arrivals` threads have arrived and every byte announced by `arrive_expect_tx` has been
// written.
struct Mbarrier {
  uint64_t state;

  __device__ __forceinline__ uint32_t address() const { return shared_address(this); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_in_cta(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_cta(address(), rank)) : "memory");
  }

  __device__ __forceinline__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Returns once the phase with this parity has completed. On a new barrier, parity 1 counts as completed.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// Waits for every thread of the cluster. It orders memory within each CTA only.
template <int kCluster>
__device__ __forceinline__ void sync_cluster() {
  __syncthreads();
  if constexpr (kCluster > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Makes newly initialised barriers visible to every thread of the cluster, and to TMA.
template <int kCluster>
__device__ __forceinline__ void sync_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  sync_cluster<kCluster>();
}

// Writes 16 bytes into another CTA's shared memory and counts them on that CTA's barrier.
__device__ __forceinline__ void store_to_cta(int rank, const float4* slot, Mbarrier& barrier, float4 value) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   map_to_cta(shared_address(slot), rank)),
               "r"(map_to_cta(barrier.address(), rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

// The same for 8 bytes, with addresses from `map_to_cta`.
__device__ __forceinline__ void store_to_cta(uint32_t slot, uint32_t barrier, float2 value) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(slot),
               "r"(barrier), "f"(value.x), "f"(value.y)
               : "memory");
}

}  // namespace gpt2::ptx
