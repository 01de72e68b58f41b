// An Op, such as a Gemm or an Attention, as a kernel of its own.
#pragma once

#include "attention.cuh"
#include "gemm.cuh"

namespace gpt2::sm90 {

template <class Op>
struct OpMemory {
  using Control = typename Op::template Control<kBufferBytesBeside<Op::template Control>>;
  using Shared = SharedMemory<Control::MainPipeline::kEnd, Control>;
};

template <class Dependency = PdlDependency, class Op>
__device__ __forceinline__ void run_op(const Op& op) {
  auto& control = OpMemory<Op>::Shared::control();
  const int warp = ptx::warp_index();
  if (warp == 0 && ptx::elect_one()) op.prefetch_maps();
  if (warp == 1 && ptx::elect_one()) control.init();
  ptx::sync_mbarrier_init<Op::Tile::kCluster>();
  if (warp < 4) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == 0 && ptx::elect_one()) op.produce(control, Dependency{});
    if (warp == 1) Dependency{}.on_kernel_start();
    if (warp > 0) op.assist(threadIdx.x - kWarp);
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    op.consume(control, Dependency{}, warp / 4 - 1);
  }
}

// Defines the kernel template gpt2::kernels::NAME, which is what a profiler shows, and the tag Kernel that launches it.
// An Op that is not warp-specialised has a `run` of its own.
#define GPT2_DEFINE_KERNEL(NAME)                                                                           \
  namespace gpt2::kernels {                                                                                \
  template <class Op>                                                                                      \
  __global__ void __launch_bounds__(Op::kCtaThreads, Op::kCtasPerSm) NAME(const __grid_constant__ Op op) { \
    if constexpr (std::is_base_of_v<sm90::WarpSpecialised, Op>) {                                          \
      sm90::run_op(op);                                                                                    \
    } else {                                                                                               \
      op.run();                                                                                            \
    }                                                                                                      \
  }                                                                                                        \
  }                                                                                                        \
  namespace {                                                                                              \
  struct Kernel {                                                                                          \
    template <class Op>                                                                                    \
    static constexpr auto of = gpt2::kernels::NAME<Op>;                                                    \
  };                                                                                                       \
  }

template <class Kernel, class Op>
cudaError_t launch_op(const Op& op, int ctas, cudaStream_t stream) {
  Launch how = {unsigned(ctas), kThreads, stream};
  how.cluster = Op::Tile::kCluster;
  return launch<Kernel::template of<Op>, OpMemory<Op>::Shared::kBytes>(how, op);
}

template <class Kernel, class Tile, class Epilogue>
cudaError_t launch_gemm(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  Gemm<Tile, Epilogue> gemm;
  GPT2_TRY(gemm.describe(problem, epilogue));
  const int ctas = std::min(gemm.ctas(), resident_ctas(problem.sms, Tile::kCluster));
  return launch_op<Kernel>(gemm, ctas, stream);
}

}  // namespace gpt2::sm90
