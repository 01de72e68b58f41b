// How the stages of the single launch wait for one another: a counter in memory for each band of 64 rows of each stage.
//
// A warpgroup that has stored its part of some rows adds their number to the band's counter. A band is complete when
// the counter reaches its rows times the parts in a row.
#pragma once

#include "../ptx/mbarrier.cuh"
#include "counter.cuh"

namespace gpt2::fused {

constexpr int kClusterSize = 2;  // the launch's cluster; a tile may use it or not

constexpr int kRowBlock = 64;  // rows that share a counter

// Which CTAs share a launch's tiles: all of them, unless the card had no room for some.
struct alignas(16) ResidentCtas {
  int cta;   // this CTA's index among the resident ones, or -1 if it started too late
  int ctas;  // how many are resident
  int unused[2];
};

// The counters of one launch. They lie in the call's workspace, whose contents are arbitrary, so the first CTA, which
// the hardware starts first, zeroes them and then writes a key that no leftover data can be expected to hold. The last
// cluster to see the key erases it. So nothing needs a reset between launches, and two streams share nothing.
struct GridCounters {
  static constexpr int kHeader = 2;         // counters for the key and for the arrivals
  static constexpr int kCountedStages = 4;  // every block stage but the last
  Counter* counters;
  int row_blocks;

  static size_t bytes(int rows) { return (kHeader + kCountedStages * ceil_div(rows, kRowBlock)) * sizeof(Counter); }
  Counter* of_stage(int stage) const { return counters + kHeader + stage * row_blocks; }

  // Called by one warp of each cluster's first CTA. Sends both CTAs their roster, which completes `opened`.
  __device__ __forceinline__ void start_launch(ResidentCtas& resident, ptx::Mbarrier& resident_ready) const {
    const int lane = threadIdx.x % kWarp;
    if (blockIdx.x == 0) {
      for (int i = 1 + lane; i < kHeader + kCountedStages * row_blocks; i += kWarp) counters[i].value = 0;
      __syncwarp();
      if (lane == 0) asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(counters), "l"(kInitKey) : "memory");
    }
    if (lane == 0) {
      acquire_when([&] { return counters[0].load() == kInitKey; });
      const ResidentCtas first = check_in();
      for (int rank = 0; rank < kClusterSize; ++rank) {
        const int cta = first.cta < 0 ? -1 : first.cta + rank;
        ptx::store_to_cta(rank, reinterpret_cast<float4*>(&resident), resident_ready,
                          {__int_as_float(cta), __int_as_float(first.ctas)});
      }
    }
    __syncwarp();
  }

 private:
  // The roll counts arrivals in its low half. If some cluster stays away, one that is tired of waiting closes it, by
  // copying the count to the high half. Those present then do all the work, so none waits for one that cannot start.
  __device__ __forceinline__ ResidentCtas check_in() const {
    constexpr int kTimeoutPolls = 64;  // polls, some 30 microseconds
    Counter& arrivals = counters[1];
    const unsigned clusters = gridDim.x / kClusterSize;
    unsigned long long seen = atomicAdd(&arrivals.value, 1) + 1;
    const unsigned arrival = unsigned(seen) - 1;
    if (arrival == clusters - 1) counters[0].value = 0;
#pragma unroll 1
    for (int polls = 0; seen < clusters; ++polls) {
      if (polls >= kTimeoutPolls) atomicCAS(&arrivals.value, seen, seen << 32 | seen);
      seen = arrivals.load();
    }
    const unsigned present = seen >> 32;
    if (!present) return {int(blockIdx.x), int(gridDim.x)};
    return {arrival < present ? int(arrival * kClusterSize) : -1, int(present * kClusterSize)};
  }
};

}  // namespace gpt2::fused
