// What a stage's tile loops need to know about the launch around them: which tiles are theirs, and when they may start.
#pragma once

#include "launch.cuh"

namespace gpt2 {

// A CTA's seat among the `count` clusters that take tiles in turn, and its rank within its own.
struct WorkerId {
  int index, count, rank;
};

// Clusters do not cross GPCs, so those of four leave some SMs out: 12 of an H100's 132.
inline int resident_ctas(int sms, int cluster) { return (cluster > 2 ? sms * 10 / 11 : sms) / cluster * cluster; }

// Times a tile, where a link keeps a trace: made when the tile is next, and started when its operands have landed.
struct NoTimer {
  __device__ __forceinline__ void start() {}
  __device__ __forceinline__ void stop(int, int) const {}
};

// A link ties a stage to its neighbours. This one is for a stage with a launch of its own, where everything is ready
// once the previous kernel has finished. Rows count tokens over the whole batch.
struct PdlDependency {
  static constexpr int kEarlyKBlocks = 3;  // of weights at most, before the activations are asked for

  // An idle warp, as the kernel starts.
  __device__ __forceinline__ void on_kernel_start() const { ptx::pdl_launch_dependents(); }
  // The producer, behind its last load.
  __device__ __forceinline__ void on_loads_issued() const {}

  template <int kCluster>
  __device__ __forceinline__ WorkerId worker_id() const {
    return {int(blockIdx.x / kCluster), int(gridDim.x / kCluster), int(blockIdx.x % kCluster)};
  }

  // The producer, before it loads these rows.
  __device__ __forceinline__ void wait_for_rows(int, int) const { ptx::pdl_wait(); }
  // A consumer warpgroup, after it has stored its part of these rows.
  __device__ __forceinline__ void signal_rows(int, int) const {}
  __device__ __forceinline__ NoTimer timer() const { return {}; }
};

}  // namespace gpt2
