// Static persistent scheduling: which tiles a CTA takes, and when it may load their inputs.
//
// An Op (a GEMM or an attention) runs its tile loops against a Dependency, which answers both questions for the launch
// around it. PdlDependency below shows the interface. The megakernel has another, in fused/counter_dependency.cuh.
#pragma once

#include "launch.cuh"

namespace gpt2 {

// A worker is a cluster. Worker `index` of `count` takes tiles index, index + count, and so on. `rank` is this CTA's
// within the cluster.
struct WorkerId {
  int index, count, rank;
};

// The most CTAs that run at once, at one an SM. Clusters do not cross GPCs, so those of four leave some SMs out: 12 of
// an H100's 132.
inline int resident_ctas(int sms, int cluster) { return (cluster > 2 ? sms * 10 / 11 : sms) / cluster * cluster; }

// The interface of a tile's timer, for launches that keep no trace. One is made when its tile is next, started when the
// first operands have arrived, and stopped with the tile's row and column.
struct NoTimer {
  __device__ __forceinline__ void start() {}
  __device__ __forceinline__ void stop(int, int) const {}
};

// For an Op with a launch of its own, whose whole input is ready once the previous kernel has finished. Rows count
// tokens over the whole batch.
struct PdlDependency {
  static constexpr int kEarlyKBlocks = 3;  // the most K blocks of weights to load before waiting for the input
  static constexpr bool kPrefetchesNextLayer = false;

  // Called by an idle warp, as the kernel starts.
  __device__ __forceinline__ void on_kernel_start() const { ptx::pdl_launch_dependents(); }
  // Called by Hopper's producer, after it has issued its last load.
  __device__ __forceinline__ void on_loads_issued() const {}

  template <int kCluster>
  __device__ __forceinline__ WorkerId worker_id() const {
    return {int(blockIdx.x / kCluster), int(gridDim.x / kCluster), int(blockIdx.x % kCluster)};
  }

  // Called by the producer, before it loads the rows from the first argument up to the second.
  __device__ __forceinline__ void wait_for_rows(int, int) const { ptx::pdl_wait(); }
  // Called by a consumer warpgroup, after it has stored its part of those rows.
  __device__ __forceinline__ void signal_rows(int, int) const {}
  __device__ __forceinline__ NoTimer timer() const { return {}; }
};

// Triggers the next kernel only after this one's last load, since a launch also delays the running kernel's loads.
struct LateTrigger : PdlDependency {
  static constexpr bool kPrefetchesNextLayer = true;

  __device__ __forceinline__ void on_kernel_start() const {}
  __device__ __forceinline__ void on_loads_issued() const { ptx::pdl_launch_dependents(); }
};

}  // namespace gpt2
