// One stage, a Gemm or an Attention, as a launch of its own.
#pragma once

#include "attention.cuh"
#include "gemm.cuh"

namespace gpt2::sm90 {

template <class Stage>
struct StageMemory {
  using Control = typename Stage::template Control<kArenaBeside<Stage::template Control>>;
  using Shared = SharedMemory<Control::Stages::kEnd, Control>;
};

template <class Link = KernelBoundary, class Stage>
__device__ __forceinline__ void run_stage(const Stage& stage) {
  auto& control = StageMemory<Stage>::Shared::control();
  const int warp = ptx::warp_index();
  if (warp == 0 && ptx::elect_lane()) stage.prefetch_maps();
  if (warp == 1 && ptx::elect_lane()) control.init();
  ptx::publish_barriers<Stage::Tile::kCluster>();
  if (warp < 4) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == 0 && ptx::elect_lane()) stage.produce(control, Link{});
    if (warp == 1) Link{}.started();
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    stage.consume(control, Link{}, warp / 4 - 1);
  }
}

// Defines the kernel template gpt2::kernels::NAME, which is what a profiler shows, and the tag Kernel that launches it.
#define GPT2_DEFINE_KERNEL(NAME)                                                                   \
  namespace gpt2::kernels {                                                                        \
  template <class Stage>                                                                           \
  __global__ void __launch_bounds__(sm90::kThreads, 1) NAME(const __grid_constant__ Stage stage) { \
    sm90::run_stage(stage);                                                                        \
  }                                                                                                \
  }                                                                                                \
  namespace {                                                                                      \
  struct Kernel {                                                                                  \
    template <class Stage>                                                                         \
    static constexpr auto of = gpt2::kernels::NAME<Stage>;                                         \
  };                                                                                               \
  }

template <class Kernel, class Stage>
cudaError_t launch_stage(const Stage& stage, int ctas, cudaStream_t stream) {
  Launch how = {unsigned(ctas), kThreads, stream};
  how.cluster = Stage::Tile::kCluster;
  return launch<Kernel::template of<Stage>, StageMemory<Stage>::Shared::kBytes>(how, stage);
}

template <class Kernel, class Tile, class Epilogue>
cudaError_t launch_gemm(const Problem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  Gemm<Tile, Epilogue> gemm;
  GPT2_TRY(gemm.describe(problem, epilogue));
  const int ctas = std::min(gemm.ctas(), resident_ctas(problem.sms, Tile::kCluster));
  return launch_stage<Kernel>(gemm, ctas, stream);
}

template <class Kernel, class Tile>
cudaError_t launch_attention(const AttentionArgs& args) {
  Attention<Tile> attention;
  GPT2_TRY(attention.describe(args));
  return launch_stage<Kernel>(attention, std::min(attention.ctas(), resident_ctas(sm_count(), Tile::kCluster)),
                              args.call.stream);
}

}  // namespace gpt2::sm90
