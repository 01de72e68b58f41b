// The whole block in one launch, from the same tile loops as the chain.
//
// Every CTA walks through the five stages in order and takes its share of each one's tiles. A tile waits for the rows
// that it reads, not for the whole stage before it, and has its first weights loaded meanwhile. Tiles are dealt only to
// CTAs that are running, and wait only for earlier stages, so nothing can deadlock however small or busy the card is.
// progress.cuh has the counters and the roll call. The stages' rings take turns in one arena.
#pragma once

#include "../sm90/gemm_tiles.cuh"
#include "counter_dependency.cuh"
#include "dataflow.cuh"
#include "folded_norm.cuh"

namespace gpt2::fused {

template <class QkvTile, class HeadTile, class ProjTile, class FcTile, class OutTile>
struct Stages {
  static_assert(FcTile::kRoomy, "its epilogue must read the moments only after its operands");
  static constexpr int kCount = 5;
  sm90::Gemm<QkvTile, FoldedNorm<false, WatchedMoments>> qkv;
  sm90::Attention<HeadTile> attention;
  sm90::Gemm<ProjTile, sm90::Residual<Storage>> proj;
  sm90::Gemm<FcTile, FoldedNorm<true, StoredMoments>> fc;
  sm90::Gemm<OutTile, sm90::Residual<Storage>> out;
  Neighbours neighbours[kCount];
  Board board;

  template <int kArenaBytes>
  struct ControlFor {
    sm90::GemmControl<QkvTile, kArenaBytes> qkv[2];  // the head start, and the remainder
    sm90::AttentionControl<HeadTile, kArenaBytes> attention;
    sm90::GemmControl<ProjTile, kArenaBytes> proj;
    sm90::GemmControl<FcTile, kArenaBytes> fc;
    sm90::GemmControl<OutTile, kArenaBytes> out;
    Roster roster;
    ptx::Barrier opened;
    ptx::Barrier vacated[kCount];  // both CTAs of the pair have finished with a ring
  };
  using Control = ControlFor<kArenaBeside<ControlFor>>;
  using Shared = SharedMemory<kArenaBeside<ControlFor>, Control>;

  // Calls visit(turn, stage, its control, its link) in order.
  template <class Visit>
  __device__ __forceinline__ void for_each(Control& control, Visit visit) const {
    const auto link = [&](int stage, Share share = Share::kAll) {
      return CounterLink{neighbours[stage], stage, share, control.roster, control.opened};
    };
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn)
      visit(turn, qkv, control.qkv[turn], link(0, turn ? Share::kRemainder : Share::kHeadStart));
    visit(2, attention, control.attention, link(1));
    visit(3, proj, control.proj, link(2));
    visit(4, fc, control.fc, link(3));
    visit(5, out, control.out, link(4));
  }

  cudaError_t describe(const Dataflow& flow, int ctas) {
    const BlockArgs& args = flow.args;
    const int proj_parts = sm90::Residual<Storage>::parts<ProjTile>(flow.width);
    GPT2_TRY(qkv.describe(flow.qkv_gemm(), {flow.qkv(), args.eps}));
    GPT2_TRY(attention.describe(flow.attention()));
    GPT2_TRY(proj.describe(flow.proj_gemm(), {flow.stream(), args.x, flow.moments()}));
    GPT2_TRY(fc.describe(flow.fc_gemm(), {flow.hidden(), args.eps, {flow.moments(), proj_parts}}));
    GPT2_TRY(out.describe(flow.out_gemm(), {args.out, flow.stream()}));

    board = {reinterpret_cast<Counter*>(static_cast<char*>(args.call.workspace) + flow.bytes()),
             ceil_div(flow.rows, kRowBlock)};
    const int parts[kCount - 1] = {qkv.order.across, int(args.heads), proj_parts, fc.order.across};
    const int dealt[kCount] = {qkv.ctas(), attention.ctas(), proj.ctas(), fc.ctas(), out.ctas()};
    const auto progress = [&](int i) {
      return i < 0 || i == kCount - 1 ? Progress{} : Progress{board.of_stage(i), parts[i]};
    };
    // Each stage's tiles are dealt on from where the last one's ended, so idle CTAs are the first to get more.
    for (int i = 0, first_cta = 0; i < kCount; first_cta = (first_cta + round_up(dealt[i++], kPair)) % ctas) {
      neighbours[i] = {progress(i - 1), progress(i), flow.rows, first_cta};
    }
    return cudaSuccess;
  }
};

template <class Stages>
__global__ void __launch_bounds__(sm90::kThreads, 1) whole_block(const __grid_constant__ Stages stages) {
  auto& control = Stages::Shared::control();
  const int warp = ptx::warp_index();
  stages.for_each(control, [&](int turn, const auto& stage, auto& its, auto) {
    if (warp == turn && ptx::elect_lane()) stage.prefetch_maps(), its.init();
  });
  if (warp == Stages::kCount + 1 && ptx::elect_lane()) {
    control.opened.init(1), control.opened.arrive_expecting(sizeof(Roster));
    for (ptx::Barrier& barrier : control.vacated) barrier.init(kPair);
  }
  ptx::publish_barriers<kPair>();
  ptx::release_dependents();
  if (warp < 4) {
    ptx::warpgroup_reg_dealloc<sm90::kProducerRegisters>();
    if (warp == 0 && ptx::elect_lane()) {
      stages.for_each(control, [&](int turn, const auto& stage, auto& its, const CounterLink& link) {
        stage.produce(its, link);
        if (turn == Stages::kCount) return;
        for (int rank = 0; rank < kPair; ++rank) control.vacated[turn].arrive_in_cta(rank);
        control.vacated[turn].wait(0);
      });
    }
    if (warp == 1 && blockIdx.x % kPair == 0) ptx::await_inputs(), stages.board.open(control.roster, control.opened);
    if (warp == 2) control.opened.wait(0);  // a CTA must not end before its roster has landed
  } else {
    ptx::warpgroup_reg_alloc<sm90::kConsumerRegisters>();
    stages.for_each(control, [&](int, const auto& stage, auto& its, const CounterLink& link) {
      stage.consume(its, link, warp / 4 - 1);
    });
  }
}

template <class Stages>
cudaError_t launch_stages(const Dataflow& flow) {
  Launch how = {unsigned(resident_ctas(sm_count(), kPair)), sm90::kThreads, flow.args.call.stream};
  how.cluster = kPair;
  Stages stages;
  GPT2_TRY(stages.describe(flow, how.grid.x));
  return launch<whole_block<Stages>, Stages::Shared::kBytes>(how, stages);
}

}  // namespace gpt2::fused
