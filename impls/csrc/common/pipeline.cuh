// The queue between a producer and its consumers: a ring of shared-memory stages with two barriers each.
// TMA fills a stage and completes `full`; each warp that reads the stage arrives on `empty`.
#pragma once

#include "../ptx/mbarrier.cuh"
#include "shared_memory.cuh"

namespace gpt2 {

// A place in a ring. Every role keeps its own and moves it past the same stages.
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t lap = 0;  // modulo 2

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }

  __device__ __forceinline__ void advance(int stages) {
    const unsigned ahead = stage + stages;
    stage = ahead % kStages, lap ^= ahead / kStages & 1;
  }
};

// The barriers. The stages themselves lie in the arena, from kOffset on.
template <int kStagesInRing, int kStageBytes, int kOffset = 0>
struct Ring {
  static constexpr int kStages = kStagesInRing, kEnd = kOffset + kStages * kStageBytes;
  using Cursor = gpt2::Cursor<kStages>;

  ptx::Barrier full[kStages], empty[kStages];

  __device__ __forceinline__ void init(int reading_warps) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) full[i].init(1), empty[i].init(reading_warps);
  }

  __device__ __forceinline__ uint32_t address(Cursor at) const {
    return ptx::shared_address(dynamic_shared) + kOffset + at.stage * kStageBytes;
  }

  // Producer: waits until the stage is free, and returns the barrier on which `bytes` must now land.
  __device__ __forceinline__ ptx::Barrier& acquire(Cursor at, int bytes) {
    empty[at.stage].wait(at.lap ^ 1);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  // Producer: waits until every stage is free, after which no other CTA will touch this one's barriers.
  __device__ __forceinline__ void drain(Cursor at) {
    for (int i = 0; i < kStages; ++i, at.advance()) empty[at.stage].wait(at.lap ^ 1);
  }

  __device__ __forceinline__ void await(Cursor at) { full[at.stage].wait(at.lap); }

  // Consumer, with its whole warp. Under multicast each of the kCtas producers writes to this stage, so all are told.
  template <int kCtas = 1>
  __device__ __forceinline__ void release(Cursor at) {
    const int lane = threadIdx.x % kWarp;
    if constexpr (kCtas == 1) {
      if (lane == 0) empty[at.stage].arrive();
    } else {
      if (lane < kCtas) empty[at.stage].arrive_in_cta(lane);
    }
  }
};

}  // namespace gpt2
