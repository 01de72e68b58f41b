// An Op, such as a Gemm or an Attention, as a kernel of its own: the roles of its warps, and tensor memory's lifetime.
//
//   warp 0      one thread issues the TMA loads            Op::produce
//   warp 1      issues the MMAs                            Op::multiply
//   warps 2, 3  spare                                      Op::assist
//   warps 4-11  two consumer warpgroups read the results   Op::consume
#pragma once

#include "../common/cta.cuh"
#include "tcgen05.cuh"

namespace gpt2::sm100 {

constexpr int kConsumerWarps = kConsumers * kWarpgroup / kWarp;

// The two consumers divide the 32 lanes that each of their warps can reach. So a warp has 16 rows, as under wgmma, and
// Hopper's epilogues and softmax serve as they are.
struct ConsumerLayout {
  static constexpr int kWarpStride = 32, kConsumerStride = 16;
  static constexpr int kBlockThreads = kConsumers * kWarpgroup;

  // The warp's first lane, at column 0.
  __device__ __forceinline__ static uint32_t origin(int warp, int consumer) {
    return tmem_address(warp % 4 * kWarpStride + consumer * kConsumerStride, 0);
  }

  // The MMA warp waits for every consumer warp anyway.
  __device__ __forceinline__ static void values_cleared() {}
};

// Called by a consumer warp: hands what it has read and written back to the MMA warp, with one arrival on `barrier`.
template <int kCtas>
__device__ __forceinline__ void release(TensorCore<kCtas>& core, ptx::Mbarrier& barrier) {
  core.fence_before_sync();
  __syncwarp();
  if (threadIdx.x % kWarp) return;
  if constexpr (kCtas == 1) {
    barrier.arrive();
  } else {
    barrier.arrive_in_cta(0);
  }
}

template <class Op>
__device__ __forceinline__ void run_op(const Op& op) {
  constexpr int kCtas = Op::Tile::kMmaCtas;
  constexpr bool kReallocates = TensorCore<kCtas>::kReallocatesRegisters;
  auto& control = OpMemory<Op>::Shared::control();
  const PdlDependency dependency;
  const WorkerId worker = dependency.worker_id<Op::Tile::kCluster>();
  const int warp = ptx::warp_index();
  if (warp == 0 && ptx::elect_one()) op.prefetch_maps();
  if (warp == 2 && ptx::elect_one()) control.init();
  if constexpr (kCtas > 1) ptx::sync_cluster<kCtas>();  // a pair allocates together, so both must have started
  if (warp == 1) control.core.allocate();
  control.core.fence_before_sync();
  ptx::sync_mbarrier_init<Op::Tile::kCluster>();
  control.core.fence_after_sync();

  if (warp < 4) {
    if constexpr (kReallocates) ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == 0 && ptx::elect_one()) op.produce(control, dependency, worker);
    if (warp == 1 && worker.rank % kCtas == 0) op.multiply(control, worker);
    if (warp == 2) dependency.on_kernel_start();  // only now, or the next kernel could take the columns first
    if (warp > 1) op.template assist<2 * kWarp>(threadIdx.x - 2 * kWarp);
    __syncwarp();
  } else {
    if constexpr (kReallocates) ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    op.consume(control, worker, warp, warp / 4 - 1);
  }

  control.core.fence_before_sync();
  ptx::sync_cluster<kCtas>();
  if (warp == 1) {
    control.core.fence_after_sync();
    control.core.deallocate();
  }
}

}  // namespace gpt2::sm100
