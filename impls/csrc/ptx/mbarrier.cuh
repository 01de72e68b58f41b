// Barriers in shared memory, named barriers, clusters and the register split between warpgroups.
#pragma once

#include "../common/math.cuh"

namespace gpt2::hopper {

constexpr int kWarpgroup = 128;
constexpr int kSharedLimit = 232448;  // bytes a CTA can have

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ __forceinline__ Octet<Operand> load_shared(uint32_t address) {
  Octet<Operand> octet;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(octet.words[0]), "=r"(octet.words[1]), "=r"(octet.words[2]), "=r"(octet.words[3])
               : "r"(address));
  return octet;
}

// With no static allocation before it, this has the 1024-byte alignment that swizzling needs.
extern __shared__ __align__(1024) unsigned char dynamic_shared[];

// A kernel's shared memory: the arena, in which rings keep their stages, and then its barriers and whatever else.
template <int kArenaBytes, class Control>
struct SharedMemory {
  static constexpr int kBytes = kArenaBytes + sizeof(Control);
  static_assert(kBytes <= kSharedLimit);

  __device__ __forceinline__ static Control& control() {
    return *reinterpret_cast<Control*>(dynamic_shared + kArenaBytes);
  }
};

// The arena that fits beside a control, whose own size hardly depends on the arena.
template <template <int> class Control>
constexpr int kArenaBeside = (kSharedLimit - sizeof(Control<kSharedLimit>)) / 1024 * 1024;

// The shuffle tells the compiler that the value is the same across the warp, so descriptors stay in uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// The same shared-memory address in another CTA of the cluster.
__device__ __forceinline__ uint32_t in_cta(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// An mbarrier. A phase ends when `arrivals` threads have arrived and every byte they announced has landed.
struct Barrier {
  uint64_t state;

  __device__ __forceinline__ uint32_t address() const { return shared_address(this); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_in_cta(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_cta(address(), rank)) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Returns once the phase with this parity has ended. Parity 1 of a new barrier counts as ended.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// Makes newly initialised barriers visible to every thread of the cluster, and to TMA.
template <int kCluster>
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (kCluster > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Writes 16 bytes into another CTA's shared memory and counts them on that CTA's barrier.
__device__ __forceinline__ void send_to_cta(int rank, const float4* slot, Barrier& barrier, float4 value) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   in_cta(shared_address(slot), rank)),
               "r"(in_cta(barrier.address(), rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

// Named barriers, for some warpgroups of a CTA. Number 0 is __syncthreads.
__device__ __forceinline__ void named_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A CTA is a producer warpgroup, which needs few registers, and two consumer warpgroups, which take the rest.
constexpr int kConsumers = 2, kThreads = (1 + kConsumers) * kWarpgroup;

__device__ __forceinline__ void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
__device__ __forceinline__ void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

}  // namespace gpt2::hopper
