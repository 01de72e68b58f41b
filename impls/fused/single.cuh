// The whole block in one launch, from the same tile loops as the chain.
//
// Every CTA walks through the five stages in order and takes its share of each one's tiles. A tile waits for the rows
// that it reads (progress.cuh), not for the whole stage before it, and has its first weights loaded meanwhile. The
// launch is cooperative, so all CTAs are resident, and a tile only ever waits for an earlier stage: nothing can
// deadlock, however small or busy the card. The stages' rings take turns in one arena.
#pragma once

#include "../cuda/hopper/gemm_choice.cuh"
#include "dataflow.cuh"
#include "folded_norm.cuh"
#include "progress.cuh"

namespace gpt2::hopper {

constexpr int kPair = 2;  // the launch's cluster; a tile may use it or not

template <class QkvTile, class HeadTile, class ProjTile, class FcTile, class OutTile>
struct Stages {
  static constexpr int kCount = 5, kArenaBytes = 200 * 1024;
  Gemm<QkvTile, NormInLoop<false>> qkv;
  Attention<HeadTile> attention;
  Gemm<ProjTile, Residual<Storage>> proj;
  Gemm<FcTile, NormInLoop<true>> fc;
  Gemm<OutTile, Residual<Storage>> out;
  Neighbours neighbours[kCount];
  Board board;

  struct Control {
    GemmControl<QkvTile, kArenaBytes> qkv;
    AttentionControl<HeadTile> attention;
    GemmControl<ProjTile, kArenaBytes> proj;
    GemmControl<FcTile, kArenaBytes> fc;
    GemmControl<OutTile, kArenaBytes> out;
    Barrier opened;
    Barrier vacated[kCount - 1];  // both CTAs of the pair have finished with a stage's ring
  };
  using Shared = SharedMemory<kArenaBytes, Control>;

  // Calls visit(number, stage, its control) in order.
  template <class Visit>
  __device__ __forceinline__ void for_each(Control& control, Visit visit) const {
    visit(0, qkv, control.qkv), visit(1, attention, control.attention), visit(2, proj, control.proj);
    visit(3, fc, control.fc), visit(4, out, control.out);
  }

  cudaError_t describe(const Dataflow& flow, int ctas) {
    const BlockArgs& args = flow.args;
    GPT2_TRY(qkv.describe(flow.qkv_gemm(), {flow.qkv(), args.eps}));
    GPT2_TRY(attention.describe(flow.attention()));
    GPT2_TRY(proj.describe(flow.proj_gemm(), {flow.stream(), args.x}));
    GPT2_TRY(fc.describe(flow.fc_gemm(), {flow.hidden(), args.eps}));
    GPT2_TRY(out.describe(flow.out_gemm(), {args.out, flow.stream()}));

    board = {static_cast<Counter*>(flow.rest()), ceil_div(flow.rows, kMmaRows)};
    const Progress none, projected = {board.of_stage(0), qkv.order.across},
                         attended = {board.of_stage(1), int(args.heads)};
    const Progress added = {board.of_stage(2), proj.order.across * ProjTile::kSplit},
                   widened = {board.of_stage(3), fc.order.across};
    const Progress links[kCount][3] = {{none, none, projected},
                                       {projected, none, attended},
                                       {attended, none, added},
                                       {added, none, widened},
                                       {widened, added, none}};
    // Each stage's tiles are dealt on from where the last one's ended, so idle CTAs are the first to get more.
    const int dealt[kCount] = {qkv.ctas(), attention.ctas(), proj.ctas(), fc.ctas(), out.ctas()};
    for (int i = 0, first_cta = 0; i < kCount; first_cta = (first_cta + round_up(dealt[i++], kPair)) % ctas) {
      neighbours[i] = {links[i][0], links[i][1], links[i][2], flow.rows, first_cta};
    }
    return cudaSuccess;
  }
};

template <class Stages>
__global__ void __launch_bounds__(kThreads, 1)
    whole_block(const __grid_constant__ Stages stages, const Upcoming upcoming) {
  auto& control = Stages::Shared::control();
  const int warp = warp_index();
  stages.for_each(control, [&](int number, const auto& stage, auto& its) {
    if (warp == number && elect_lane()) stage.prefetch_maps(), its.init();
  });
  if (warp == Stages::kCount && elect_lane()) {
    control.opened.init(1);
    for (Barrier& barrier : control.vacated) barrier.init(kPair);
  }
  publish_barriers<kPair>();
  release_dependents();
  const auto link = [&](int number) { return CounterLink{stages.neighbours[number], control.opened}; };
  if (warp < 4) {
    become_producer();
    if (warp == 0 && elect_lane()) {
      stages.for_each(control, [&](int number, const auto& stage, auto& its) {
        stage.produce(its, link(number));
        if (number == Stages::kCount - 1) return;
        for (int rank = 0; rank < kPair; ++rank) control.vacated[number].arrive_in_cta(rank);
        control.vacated[number].wait(0);
      });
    }
    if (warp == 1) await_inputs(), stages.board.open(control.opened), upcoming.prefetch();
  } else {
    become_consumer();
    stages.for_each(control,
                    [&](int number, const auto& stage, auto& its) { stage.consume(its, link(number), warp / 4 - 1); });
  }
}

template <class Stages>
cudaError_t launch_stages(const Dataflow& flow, Upcoming upcoming) {
  Launch how = {unsigned(resident_ctas(kPair)), kThreads, flow.args.call.stream};
  how.cluster = kPair, how.cooperative = true;
  Stages stages;
  GPT2_TRY(stages.describe(flow, how.grid.x));
  return launch<whole_block<Stages>, Stages::Shared::kBytes>(how, stages, upcoming);
}

}  // namespace gpt2::hopper
