// An Op, such as a Gemm or an Attention, as a kernel of its own. The consumers issue wgmma.
#pragma once

#include "../common/cta.cuh"

namespace gpt2::sm90 {

template <class Dependency = LateTrigger, class Op>
__device__ __forceinline__ void run_op(const Op& op) {
  auto& control = OpMemory<Op>::Shared::control();
  const int warp = ptx::warp_index();
  if (warp == 0 && ptx::elect_one()) op.prefetch_maps();
  if (warp == 1 && ptx::elect_one()) control.init();
  ptx::sync_mbarrier_init<Op::Tile::kCluster>();
  if (warp < 4) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters + kConsumers * Op::kLentRegisters>();
    if (warp == 0 && ptx::elect_one()) op.produce(control, Dependency{});
    if (warp == 1) Dependency{}.on_kernel_start();
    if (warp > 0) op.template assist<kWarpgroup - kWarp>(threadIdx.x - kWarp);
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters - Op::kLentRegisters>();
    op.consume(control, Dependency{}, warp / 4 - 1);
  }
}

}  // namespace gpt2::sm90
