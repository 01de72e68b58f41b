// A producer-consumer pipeline in the manner of CUTLASS's PipelineTmaAsync: a circular buffer of shared-memory stages
// with two mbarriers each. TMA fills a stage and completes `full`. Each warp that has read the stage arrives on
// `empty`.
#pragma once

#include "../ptx/mbarrier.cuh"
#include "shared_memory.cuh"

namespace gpt2 {

// A position in a pipeline. The producer and each consumer keep their own, and advance it past the same stages.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;  // flips each time that `stage` wraps

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  __device__ __forceinline__ void advance(int stages) {
    const unsigned ahead = stage + stages;
    stage = ahead % kStages;
    phase ^= ahead / kStages & 1;
  }
};

// Holds the barriers only. The stages' buffers lie in dynamic shared memory, from kOffset to kEnd.
template <int kStageCount, int kStageBytes, int kOffset = 0>
struct Pipeline {
  static constexpr int kStages = kStageCount;
  static constexpr int kEnd = kOffset + kStages * kStageBytes;
  using State = PipelineState<kStages>;

  ptx::Mbarrier full[kStages], empty[kStages];

  __device__ __forceinline__ void init(int consumer_warps, int producers = 1) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      full[i].init(producers);
      empty[i].init(consumer_warps);
    }
  }

  __device__ __forceinline__ uint32_t address(State state) const {
    return ptx::shared_address(dynamic_shared) + kOffset + state.stage * kStageBytes;
  }

  // Waits until the stage is empty, and returns its `full` barrier, which now expects `bytes` from TMA.
  __device__ __forceinline__ ptx::Mbarrier& producer_acquire(State state, int bytes) {
    empty[state.stage].wait(state.phase ^ 1);
    full[state.stage].arrive_expect_tx(bytes);
    return full[state.stage];
  }

  // Waits until every stage is empty, after which no other CTA will touch this one's barriers.
  __device__ __forceinline__ void producer_tail(State state) {
    for (int i = 0; i < kStages; ++i) {
      empty[state.stage].wait(state.phase ^ 1);
      state.advance();
    }
  }

  // Waits only for the stage that was filled last.
  __device__ __forceinline__ void producer_wait_for_last(State state) {
    state.advance(kStages - 1);
    empty[state.stage].wait(state.phase ^ 1);
  }

  __device__ __forceinline__ void consumer_wait(State state) { full[state.stage].wait(state.phase); }

  // Called by a whole warp. Under multicast the producers of kCtas CTAs write to this stage, so it signals them all.
  template <int kCtas = 1>
  __device__ __forceinline__ void consumer_release(State state) {
    const int lane = threadIdx.x % kWarp;
    if constexpr (kCtas == 1) {
      if (lane == 0) empty[state.stage].arrive();
    } else {
      if (lane < kCtas) empty[state.stage].arrive_in_cta(lane);
    }
  }
};

}  // namespace gpt2
