// What a stage's tile loops need to know about the launch around them: which tiles are theirs, and when they may start.
#pragma once

#include "launch.cuh"

namespace gpt2 {

// A CTA's seat among the `count` clusters that take tiles in turn, and its rank within its own.
struct Seat {
  int number, count, rank;
};

// Clusters do not cross GPCs, so those of four leave some SMs out: 12 of an H100's 132.
inline int resident_ctas(int sms, int cluster) { return (cluster > 2 ? sms * 10 / 11 : sms) / cluster * cluster; }

// Times a tile, where a link keeps a trace: made when the tile is next, and started when its operands have landed.
struct NoStopwatch {
  __device__ __forceinline__ void start() {}
  __device__ __forceinline__ void stop(int, int) const {}
};

// A link ties a stage to its neighbours. This one is for a stage with a launch of its own, where everything is ready
// once the previous kernel has finished. Rows count tokens over the whole batch.
struct KernelBoundary {
  static constexpr int kEarlySteps = 3;  // of weights at most, before the activations are asked for

  // An idle warp, as the kernel starts.
  __device__ __forceinline__ void started() const { ptx::release_dependents(); }
  // The producer, behind its last load.
  __device__ __forceinline__ void requested_all() const {}

  template <int kCluster>
  __device__ __forceinline__ Seat seat() const {
    return {int(blockIdx.x / kCluster), int(gridDim.x / kCluster), int(blockIdx.x % kCluster)};
  }

  // The producer, before it loads these rows.
  __device__ __forceinline__ void await_operands(int, int) const { ptx::await_inputs(); }
  // A consumer warpgroup, after it has stored its part of these rows.
  __device__ __forceinline__ void publish(int, int) const {}
  __device__ __forceinline__ NoStopwatch stopwatch() const { return {}; }
};

}  // namespace gpt2
