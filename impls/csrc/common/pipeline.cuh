// The queue between a producer and its consumers: a ring of shared-memory stages with two barriers each.
// TMA fills a stage and completes `full`; each warp that reads the stage arrives on `empty`.
#pragma once

#include "../ptx/mbarrier.cuh"
#include "shared_memory.cuh"

namespace gpt2 {

// A place in a ring. Every role keeps its own and moves it past the same stages.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;  // modulo 2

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

// The barriers. The stages themselves lie in the arena, from kOffset on.
template <int kStageCount, int kStageBytes, int kOffset = 0>
struct Pipeline {
  static constexpr int kStages = kStageCount;
  static constexpr int kEnd = kOffset + kStages * kStageBytes;
  using State = PipelineState<kStages>;

  ptx::Mbarrier full[kStages], empty[kStages];

  __device__ __forceinline__ void init(int consumer_warps) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      full[i].init(1);
      empty[i].init(consumer_warps);
    }
  }

  __device__ __forceinline__ uint32_t address(State state) const {
    return ptx::shared_address(dynamic_shared) + kOffset + state.stage * kStageBytes;
  }

  // Producer: waits until the stage is free, and returns the barrier on which `bytes` must now land.
  __device__ __forceinline__ ptx::Mbarrier& producer_acquire(State state, int bytes) {
    empty[state.stage].wait(state.phase ^ 1);
    full[state.stage].arrive_expect_tx(bytes);
    return full[state.stage];
  }

  // Producer: waits until every stage is free, after which no other CTA will touch this one's barriers.
  __device__ __forceinline__ void producer_tail(State state) {
    for (int i = 0; i < kStages; ++i) {
      empty[state.stage].wait(state.phase ^ 1);
      state.advance();
    }
  }

  __device__ __forceinline__ void consumer_wait(State state) { full[state.stage].wait(state.phase); }

  // Consumer, with its whole warp. Under multicast each of the kCtas producers writes to this stage, so all are told.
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
