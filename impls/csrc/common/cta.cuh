// The warp-specialised CTA of the persistent kernels: a producer warpgroup, in which a single thread issues TMA loads,
// and two consumer warpgroups, which hold the accumulators.
#pragma once

#include <algorithm>

#include "../ptx/warp.cuh"
#include "scheduler.cuh"
#include "shared_memory.cuh"

namespace gpt2 {

constexpr int kConsumers = 2;
constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;  // per thread

// What the Ops with such a CTA have in common.
struct WarpSpecialised {
  static constexpr int kCtaThreads = kThreads, kCtasPerSm = 1;
  static constexpr int kLentRegisters = 0;  // by each consumer thread, to the producer warpgroup

  // Run by the producer warpgroup's kSpareThreads idle threads, which count from 0.
  template <int kSpareThreads>
  __device__ __forceinline__ void assist(int) const {}
};

// Such an Op's shared memory, in a kernel of its own.
template <class Op>
struct OpMemory {
  using Control = typename Op::template Control<kBufferBytesBeside<Op::template Control>>;
  using Shared = SharedMemory<Control::MainPipeline::kEnd, Control>;
};

// `Kernel` is the tag that GPT2_DEFINE_KERNEL makes.
template <class Kernel, class Op>
cudaError_t launch_persistent(const Op& op, int sms, cudaStream_t stream) {
  Launch how = {unsigned(std::min(op.ctas(), resident_ctas(sms, Op::Tile::kCluster))), kThreads, stream};
  how.cluster = Op::Tile::kCluster;
  return launch<Kernel::template of<Op>, OpMemory<Op>::Shared::kBytes>(how, op);
}

}  // namespace gpt2
