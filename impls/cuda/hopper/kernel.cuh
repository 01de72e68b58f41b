// One stage, a Gemm or an Attention, as a launch of its own.
#pragma once

#include "attention.cuh"
#include "gemm.cuh"

namespace gpt2::hopper {

template <class Stage>
struct StageMemory {
  using Control = typename Stage::template Control<kArenaBeside<Stage::template Control>>;
  using Shared = SharedMemory<Control::Stages::kEnd, Control>;
};

template <class Stage>
__global__ void __launch_bounds__(kThreads, 1)
    stage_kernel(const __grid_constant__ Stage stage, const Upcoming upcoming) {
  auto& control = StageMemory<Stage>::Shared::control();
  const int warp = warp_index();
  if (warp == 0 && elect_lane()) stage.prefetch_maps();
  if (warp == 1 && elect_lane()) control.init();
  publish_barriers<Stage::Tile::kCluster>();
  release_dependents();
  if (warp < 4) {
    become_producer();
    if (warp == 0 && elect_lane()) stage.produce(control, KernelBoundary{});
    if (warp == 1) await_inputs(), upcoming.prefetch();
  } else {
    become_consumer();
    stage.consume(control, KernelBoundary{}, warp / 4 - 1);
  }
}

template <class Stage>
cudaError_t launch_stage(const Stage& stage, int ctas, Upcoming upcoming, cudaStream_t stream) {
  Launch how = {unsigned(ctas), kThreads, stream};
  how.cluster = Stage::Tile::kCluster;
  return launch<stage_kernel<Stage>, StageMemory<Stage>::Shared::kBytes>(how, stage, upcoming);
}

// Clusters do not cross GPCs, so those of four leave some SMs out: 12 of an H100's 132.
inline int resident_ctas(int sms, int cluster) { return (cluster > 2 ? sms * 10 / 11 : sms) / cluster * cluster; }

template <class Tile, class Epilogue>
cudaError_t launch_gemm(const Problem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  Gemm<Tile, Epilogue> gemm;
  GPT2_TRY(gemm.describe(problem, epilogue));
  const int ctas = std::min(gemm.ctas(), resident_ctas(problem.sms, Tile::kCluster));
  return launch_stage(gemm, ctas, problem.upcoming, stream);
}

template <class Tile>
cudaError_t launch_attention(const AttentionArgs& args, Upcoming upcoming) {
  Attention<Tile> attention;
  GPT2_TRY(attention.describe(args));
  return launch_stage(attention, std::min(attention.ctas(), resident_ctas(sm_count(), Tile::kCluster)), upcoming,
                      args.call.stream);
}

}  // namespace gpt2::hopper
