// How the stages of the single launch wait for one another: a counter in memory for each band of 64 rows of each stage.
//
// A warpgroup that has stored its part of some rows adds their number to the band's counter. A band is complete when
// the counter reaches its rows times the parts in a row.
#pragma once

#include "../sm90/wgmma.cuh"
#include "trace.cuh"

namespace gpt2::hopper {

constexpr int kPair = 2;  // the launch's cluster; a tile may use it or not

struct alignas(128) Counter {  // a cache line each, so that polling one does not hold up adding to another
  unsigned long long value;

  __device__ __forceinline__ unsigned long long peek() const {
    unsigned long long seen;
    asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(seen) : "l"(this) : "memory");
    return seen;
  }
};

// A wait of many seconds can only be a fault, and ends the kernel with an error.
template <class Ready>
__device__ __forceinline__ void poll_until(Ready ready) {
  constexpr int kMostPolls = 1 << 26;
#pragma unroll 1
  for (int polls = 0; !ready(); ++polls) {
    if (polls == kMostPolls) __trap();
  }
}

// Waits until `ready()`, and then sees what was written before the counters that it read.
template <class Ready>
__device__ __forceinline__ void spin_until(Ready ready) {
  poll_until(ready);
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

// Which CTAs share a launch's tiles: all of them, unless the card had no room for some.
struct alignas(16) Roster {
  int cta, ctas;  // this CTA's number among those present, or -1 if it came too late; and how many are
  int unused[2];
};

// The counters of one launch. They lie in the call's workspace, whose contents are arbitrary, so the first CTA, which
// the hardware starts first, zeroes them and then writes a key that no leftover data can be expected to hold. The last
// cluster to see the key erases it. So nothing needs a reset between launches, and two streams share nothing.
struct Board {
  static constexpr unsigned long long kKey = 0x7fc3'7e5a'ffd9'fe27;  // four NaNs, or two
  static constexpr int kHeader = 2, kStages = 4;                     // the key and the roll; every stage but the last
  Counter* counters;
  int bands;

  static size_t bytes(int rows) { return (kHeader + kStages * ceil_div(rows, kMmaRows)) * sizeof(Counter); }
  Counter* of_stage(int stage) const { return counters + kHeader + stage * bands; }

  // Called by one warp of each cluster's first CTA. Sends both CTAs their roster, which completes `opened`.
  __device__ __forceinline__ void open(Roster& roster, Barrier& opened) const {
    const int lane = threadIdx.x % kWarp;
    if (blockIdx.x == 0) {
      for (int i = 1 + lane; i < kHeader + kStages * bands; i += kWarp) counters[i].value = 0;
      __syncwarp();
      if (lane == 0) asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(counters), "l"(kKey) : "memory");
    }
    if (lane == 0) {
      spin_until([&] { return counters[0].peek() == kKey; });
      const Roster first = answer_roll_call();
      for (int rank = 0; rank < kPair; ++rank) {
        const int cta = first.cta < 0 ? -1 : first.cta + rank;
        send_to_cta(rank, reinterpret_cast<float4*>(&roster), opened,
                    {__int_as_float(cta), __int_as_float(first.ctas)});
      }
    }
    __syncwarp();
  }

 private:
  // The roll counts arrivals in its low half. If some cluster stays away, one that is tired of waiting closes it, by
  // copying the count to the high half. Those present then do all the work, so none waits for one that cannot start.
  __device__ __forceinline__ Roster answer_roll_call() const {
    constexpr int kPatience = 64;  // polls, some 30 microseconds
    Counter& roll = counters[1];
    const unsigned clusters = gridDim.x / kPair;
    unsigned long long seen = atomicAdd(&roll.value, 1) + 1;
    const unsigned arrival = unsigned(seen) - 1;
    if (arrival == clusters - 1) counters[0].value = 0;
#pragma unroll 1
    for (int polls = 0; seen < clusters; ++polls) {
      if (polls >= kPatience) atomicCAS(&roll.value, seen, seen << 32 | seen);
      seen = roll.peek();
    }
    const unsigned present = seen >> 32;
    if (!present) return {int(blockIdx.x), int(gridDim.x)};
    return {arrival < present ? int(arrival * kPair) : -1, int(present * kPair)};
  }
};

// One stage's counters. Without any, it stands for the block's input or output.
struct Progress {
  Counter* bands = nullptr;
  int parts = 0;
};

// A stage's place in the launch.
struct Neighbours {
  Progress operands, output;
  int rows;
  int first_cta;  // where its tiles are dealt from, when every CTA is present
};

// The first stage does not wait for the roll call: each CTA takes a head start on the tile that it has if all are
// present. If they are not, that tile goes unpublished, and the stage's remainder is the whole stage.
enum class Share { kHeadStart, kRemainder, kAll };

// The link of a stage within the single launch. deal.cuh says who calls what.
struct CounterLink : Neighbours {
  static constexpr int kEarlySteps = 6;  // its waits are longer than a kernel's
  int stage;
  Share share;
  const Roster& roster;
  Barrier& opened;

  template <int kCluster>
  __device__ __forceinline__ Seat seat() const {
    constexpr int kBeyond = 1 << 28;  // more than there are tiles
    const int rank = blockIdx.x % kCluster;
    if (share == Share::kHeadStart) return {int(blockIdx.x / kCluster), kBeyond, rank};
    opened.wait(0);
    const int cta = roster.cta, ctas = roster.ctas, count = ctas / kCluster;
    if (ctas < gridDim.x) return {cta < 0 ? kBeyond : cta / kCluster, count, rank};
    const int number = (cta + (cta < first_cta ? ctas : 0) - first_cta) / kCluster;
    return {share == Share::kRemainder ? number + count : number, count, rank};
  }

  __device__ __forceinline__ Stopwatch stopwatch() const {
    return {threadIdx.x % kWarpgroup == 0, int(threadIdx.x / kWarpgroup) - 1, stage};
  }

  __device__ __forceinline__ void requested_all() const {}

  __device__ __forceinline__ void await_operands(int first_row, int end_row) const {
    if (!operands.bands) return await_inputs();
    const int first = first_row / kMmaRows, last = ceil_div(min(end_row, rows), kMmaRows) - 1;
    constexpr int kAtOnce = 8;  // loads in flight
#pragma unroll 1
    for (int top = last; top >= first; top -= kAtOnce) {
      spin_until([&] {
        unsigned seen[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) seen[i] = top - i >= first ? operands.bands[top - i].peek() : ~0u;
        bool complete = seen[0] >= min(kMmaRows, rows - top * kMmaRows) * operands.parts;
#pragma unroll
        for (int i = 1; i < kAtOnce; ++i) complete &= seen[i] >= kMmaRows * operands.parts;
        return complete;
      });
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");  // TMA is about to read what ordinary stores wrote
  }

  __device__ __forceinline__ void publish(int first_row, int end_row) const {
    constexpr int kStored = 2;  // plus the warpgroup's number, from 1: named barriers past the Handover's
    if (!output.bands) return;
    named_sync(kStored + threadIdx.x / kWarpgroup, kWarpgroup);
    const int band = first_row / kMmaRows + threadIdx.x % kWarpgroup;
    const int stored = min(min(end_row, rows), (band + 1) * kMmaRows) - max(first_row, band * kMmaRows);
    opened.wait(0);
    const bool counts = stored > 0 && (share != Share::kHeadStart || roster.ctas == gridDim.x);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p red.release.gpu.add.u64 [%0], %1; }" ::"l"(output.bands + band),
        "l"(uint64_t(stored)), "r"(int(counts))
        : "memory");
  }
};

}  // namespace gpt2::hopper
