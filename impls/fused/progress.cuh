// How the stages of the single launch wait for one another: a counter in memory for each band of 64 rows of each stage.
//
// A warpgroup that has stored its part of some rows adds their number to the band's counter. A band is complete when
// the counter reaches its rows times the parts in a row.
#pragma once

#include "../cuda/hopper/deal.cuh"
#include "../cuda/hopper/wgmma.cuh"

namespace gpt2::hopper {

struct alignas(128) Counter {  // a cache line each, so that polling one does not hold up adding to another
  unsigned long long value;

  __device__ __forceinline__ unsigned long long peek() const {
    unsigned long long seen;
    asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(seen) : "l"(this) : "memory");
    return seen;
  }
};

// Waits until `ready()`, and then sees what was written before the counters that it read. A wait of many seconds can
// only be a fault, and ends the kernel with an error.
template <class Ready>
__device__ __forceinline__ void spin_until(Ready ready) {
  constexpr int kMostPolls = 1 << 26;
#pragma unroll 1
  for (int polls = 0; !ready(); ++polls) {
    if (polls == kMostPolls) __trap();
  }
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

// The counters of one launch. They lie in the call's workspace, whose contents are arbitrary, so the first CTA zeroes
// them and then writes a key that no leftover data can be expected to hold. The last CTA to see the key erases it, so
// nothing needs a reset between launches, and two streams share nothing.
struct Board {
  static constexpr unsigned long long kKey = 0x7fc3'a5e1'ffd9'4b27;  // two NaNs in every float format
  static constexpr int kHeader = 2, kStages = 4;  // the key and its readers; every stage but the last
  Counter* counters;
  int bands;

  static size_t bytes(int rows) { return (kHeader + kStages * ceil_div(rows, kMmaRows)) * sizeof(Counter); }
  Counter* of_stage(int stage) const { return counters + kHeader + stage * bands; }

  // Called by one warp of each CTA, which then arrives on `opened`.
  __device__ __forceinline__ void open(Barrier& opened) const {
    Counter &key = counters[0], &readers = counters[1];
    const int lane = threadIdx.x % kWarp;
    if (blockIdx.x == 0) {
      for (int i = 1 + lane; i < kHeader + kStages * bands; i += kWarp) counters[i].value = 0;
      __syncwarp();
      if (lane == 0) asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(&key), "l"(kKey) : "memory");
    }
    if (lane == 0) {
      spin_until([&] { return key.peek() == kKey; });
      opened.arrive();
      if (atomicAdd(&readers.value, 1) == gridDim.x - 1) key.value = 0;
    }
    __syncwarp();
  }
};

// One stage's counters. Without any, it stands for the block's input or output.
struct Progress {
  Counter* bands = nullptr;
  int parts = 0;
};

struct Neighbours {
  Progress operands, residual, output;
  int rows, first_cta;
};

// The link of a stage within the single launch. deal.cuh says who calls what.
struct CounterLink : Neighbours {
  Barrier& opened;

  __device__ __forceinline__ void await_operands(int first_row, int end_row) const {
    await(operands, first_row, end_row);
    asm volatile("fence.proxy.async.global;" ::: "memory");  // TMA is about to read what ordinary stores wrote
  }

  __device__ __forceinline__ void await_residual(int first_row, int end_row) const {
    await(residual, first_row, end_row);
  }

  __device__ __forceinline__ void publish(int first_row, int end_row) const {
    constexpr int kStored = 2;  // plus the warpgroup's number, from 1: named barriers past the Handover's
    if (!output.bands) return;
    named_sync(kStored + threadIdx.x / kWarpgroup, kWarpgroup);
    const int band = first_row / kMmaRows + threadIdx.x % kWarpgroup;
    const int stored = min(min(end_row, rows), (band + 1) * kMmaRows) - max(first_row, band * kMmaRows);
    if (stored > 0) {
      opened.wait(0);
      asm volatile("red.release.gpu.add.u64 [%0], %1;" ::"l"(output.bands + band), "l"(uint64_t(stored)) : "memory");
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void await(Progress stage, int first_row, int end_row) const {
    if (!stage.bands) return await_inputs();
    opened.wait(0);
    const int first = first_row / kMmaRows, last = ceil_div(min(end_row, rows), kMmaRows) - 1;
    constexpr int kAtOnce = 8;  // loads in flight
#pragma unroll 1
    for (int top = last; top >= first; top -= kAtOnce) {
      spin_until([&] {
        unsigned seen[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) seen[i] = top - i >= first ? stage.bands[top - i].peek() : ~0u;
        bool complete = seen[0] >= min(kMmaRows, rows - top * kMmaRows) * stage.parts;
#pragma unroll
        for (int i = 1; i < kAtOnce; ++i) complete &= seen[i] >= kMmaRows * stage.parts;
        return complete;
      });
    }
  }
};

}  // namespace gpt2::hopper
