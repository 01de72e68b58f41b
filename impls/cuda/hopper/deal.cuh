// What a stage's tile loops need to know about the launch around them: which tiles are theirs, and when they may start.
#pragma once

#include "../common/launch.cuh"

namespace gpt2::hopper {

// A CTA's seat among the clusters of kCluster that take tiles in turn, starting with the one at CTA `first_cta`.
template <int kCluster>
struct Seat {
  int number, count, rank;

  __device__ __forceinline__ explicit Seat(int first_cta)
      : number((blockIdx.x + (blockIdx.x < first_cta ? gridDim.x : 0) - first_cta) / kCluster),
        count(gridDim.x / kCluster),
        rank(blockIdx.x % kCluster) {}
};

// A link ties a stage to its neighbours. This one is for a stage with a launch of its own, where everything is ready
// once the previous kernel has finished. Rows count tokens over the whole batch.
struct KernelBoundary {
  static constexpr int first_cta = 0;

  // The producer, before it loads these rows.
  __device__ __forceinline__ void await_operands(int, int) const { await_inputs(); }
  // A consumer warp, before its epilogue reads these rows.
  __device__ __forceinline__ void await_residual(int, int) const { await_inputs(); }
  // A consumer warpgroup, after it has stored its part of these rows.
  __device__ __forceinline__ void publish(int, int) const {}
};

}  // namespace gpt2::hopper
