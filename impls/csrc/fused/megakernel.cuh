// The megakernel: the whole block in one launch, from the same Ops as the chain.
//
// Every CTA walks through the block's five stages in order and takes its share of each one's tiles. A tile waits for
// the rows that it reads, not for the whole stage before it, and has its first weights loaded meanwhile. Tiles are
// scheduled only on resident CTAs, and wait only for earlier stages, so none waits for a CTA that cannot start.
// The Ops' pipelines use the same shared-memory buffers, one after another.
#pragma once

#include "../sm90/attention.cuh"
#include "../sm90/gemm_tiles.cuh"
#include "counter_dependency.cuh"
#include "dataflow.cuh"
#include "folded_norm.cuh"

namespace gpt2::fused {

template <class QkvTile, class AttentionTile, class ProjTile, class FcTile, class OutTile>
struct Megakernel {
  static_assert(FcTile::kHasSpareRegisters, "its epilogue must read the moments only after its operands");
  static constexpr int kBlockStages = 5;
  sm90::Gemm<QkvTile, FoldedNorm<false, InlineMoments>> qkv;
  sm90::Attention<AttentionTile> attention;
  sm90::Gemm<ProjTile, Residual<Storage>> proj;
  sm90::Gemm<FcTile, FoldedNorm<true, StoredMoments>> fc;
  sm90::Gemm<OutTile, Residual<Storage>> out;
  StageDependencies dependencies[kBlockStages];
  GridCounters grid_counters;

  template <int kBufferBytes>
  struct ControlFor {
    sm90::GemmControl<QkvTile, kBufferBytes> qkv[2];  // the speculative pass, and the remainder
    sm90::AttentionControl<AttentionTile, kBufferBytes> attention;
    sm90::GemmControl<ProjTile, kBufferBytes> proj;
    sm90::GemmControl<FcTile, kBufferBytes> fc;
    sm90::GemmControl<OutTile, kBufferBytes> out;
    ResidentCtas resident;
    ptx::Mbarrier resident_ready;
    ptx::Mbarrier buffers_free[kBlockStages];  // by slot: both CTAs of the cluster have drained its pipeline
  };
  using Control = ControlFor<kBufferBytesBeside<ControlFor>>;
  using Shared = SharedMemory<kBufferBytesBeside<ControlFor>, Control>;

  // Calls visit(slot, op, its control, its dependency) in order. There are six slots, since qkv has two passes.
  template <class Visit>
  __device__ __forceinline__ void for_each(Control& control, Visit visit) const {
    const auto dependency = [&](int stage, Pass pass = Pass::kAll) {
      return CounterDependency{dependencies[stage], stage, pass, control.resident, control.resident_ready};
    };
#pragma unroll 1
    for (int slot = 0; slot < 2; ++slot) {
      visit(slot, qkv, control.qkv[slot], dependency(0, slot ? Pass::kRemainder : Pass::kSpeculative));
    }
    visit(2, attention, control.attention, dependency(1));
    visit(3, proj, control.proj, dependency(2));
    visit(4, fc, control.fc, dependency(3));
    visit(5, out, control.out, dependency(4));
  }

  cudaError_t describe(const Dataflow& flow, int ctas) {
    const BlockArgs& args = flow.args;
    const int proj_parts = moment_parts<ProjTile>(flow.width);
    GPT2_TRY(qkv.describe(flow.qkv_gemm(), {flow.qkv(), args.eps}));
    GPT2_TRY(attention.describe(flow.attention()));
    GPT2_TRY(proj.describe(flow.proj_gemm(), {flow.residual(), args.x, flow.moments()}));
    GPT2_TRY(fc.describe(flow.fc_gemm(), {flow.hidden(), args.eps, {flow.moments(), proj_parts}}));
    GPT2_TRY(out.describe(flow.out_gemm(), {args.out, flow.residual()}));

    grid_counters = {reinterpret_cast<Counter*>(static_cast<char*>(args.call.workspace) + flow.bytes()),
                     ceil_div(flow.rows, kRowBlock)};
    const int parts[kBlockStages - 1] = {qkv.order.tiles_n, int(args.heads), proj_parts, fc.order.tiles_n};
    const int stage_ctas[kBlockStages] = {qkv.ctas(), attention.ctas(), proj.ctas(), fc.ctas(), out.ctas()};
    const auto progress = [&](int i) {
      return i < 0 || i == kBlockStages - 1 ? StageProgress{} : StageProgress{grid_counters.of_stage(i), parts[i]};
    };
    // Each stage's tiles start at the CTA after the previous stage's last, so idle CTAs are the first to get more.
    int first_cta = 0;
    for (int i = 0; i < kBlockStages; ++i) {
      dependencies[i] = {progress(i - 1), progress(i), flow.rows, first_cta};
      first_cta = (first_cta + round_up(stage_ctas[i], kClusterSize)) % ctas;
    }
    return cudaSuccess;
  }
};

template <class Megakernel>
__global__ void __launch_bounds__(kThreads, 1) whole_block(const __grid_constant__ Megakernel megakernel) {
  auto& control = Megakernel::Shared::control();
  const int warp = ptx::warp_index();
  megakernel.for_each(control, [&](int slot, const auto& op, auto& op_control, auto) {
    if (warp == slot && ptx::elect_one()) {
      op.prefetch_maps();
      op_control.init();
    }
  });
  if (warp == Megakernel::kBlockStages + 1 && ptx::elect_one()) {
    control.resident_ready.init(1);
    control.resident_ready.arrive_expect_tx(sizeof(ResidentCtas));
    for (ptx::Mbarrier& barrier : control.buffers_free) barrier.init(kClusterSize);
  }
  ptx::sync_mbarrier_init<kClusterSize>();
  ptx::pdl_launch_dependents();
  if (warp < 4) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == 0 && ptx::elect_one()) {
      megakernel.for_each(control,
                          [&](int slot, const auto& op, auto& op_control, const CounterDependency& dependency) {
                            op.produce(op_control, dependency);
                            if (slot == Megakernel::kBlockStages) return;
                            for (int rank = 0; rank < kClusterSize; ++rank) {
                              control.buffers_free[slot].arrive_in_cta(rank);
                            }
                            control.buffers_free[slot].wait(0);
                          });
    }
    if (warp == 1 && blockIdx.x % kClusterSize == 0) {
      ptx::pdl_wait();
      megakernel.grid_counters.start_launch(control.resident, control.resident_ready);
    }
    if (warp == 2) control.resident_ready.wait(0);  // a CTA must not exit before `resident` is written
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    megakernel.for_each(control, [&](int, const auto& op, auto& op_control, const CounterDependency& dependency) {
      op.consume(op_control, dependency, ptx::warp_index() / 4 - 1);  // CUDA 12.6 would spill `warp`
    });
  }
}

template <class Megakernel>
cudaError_t launch_with(const Dataflow& flow) {
  Launch how = {unsigned(resident_ctas(sm_count(), kClusterSize)), kThreads, flow.args.call.stream};
  how.cluster = kClusterSize;
  Megakernel megakernel;
  GPT2_TRY(megakernel.describe(flow, how.grid.x));
  return launch<whole_block<Megakernel>, Megakernel::Shared::kBytes>(how, megakernel);
}

}  // namespace gpt2::fused
