// A record of every tile of a launch that profilers see as one bar. Without GPT2_TRACE it compiles to nothing.
#pragma once

#include "../common/scheduler.cuh"

namespace gpt2::fused {

#ifdef GPT2_TRACE

// Python mirrors this with ctypes. Times are nanoseconds on a clock that all SMs share.
struct TileRecord {
  uint64_t asked, started, ended;  // the tile was next; its operands had come; its results were stored
  int32_t sm, worker, stage, row, column;
};

constexpr unsigned kMaxRecords = 1 << 18;
static __device__ TileRecord tile_records[kMaxRecords];
static __device__ unsigned tiles_recorded;

// Constructed by all the threads that share a tile: a warpgroup or a CTA. Only the one that `writes` makes a record.
struct TileTimer {
  unsigned slot = kMaxRecords;
  uint64_t asked = now();
  uint64_t started = asked;
  int worker, stage;

  __device__ __forceinline__ TileTimer(bool writes, int worker, int stage) : worker(worker), stage(stage) {
    if (writes) slot = atomicAdd(&tiles_recorded, 1);  // now, so that the answer is there when the tile ends
  }

  __device__ __forceinline__ static uint64_t now() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
    return time;
  }

  __device__ __forceinline__ void start() { started = now(); }

  __device__ __forceinline__ void stop(int row, int column) const {
    int sm;
    asm("mov.u32 %0, %%smid;" : "=r"(sm));
    if (slot < kMaxRecords) tile_records[slot] = {asked, started, now(), sm, worker, stage, row, column};
  }
};

// Copies out up to `room` of the records since the last call, and sets `count` to how many tiles ran.
extern "C" int take_trace(TileRecord* records, unsigned capacity, unsigned* count) {
  constexpr unsigned kNone = 0;
  GPT2_TRY(cudaDeviceSynchronize());
  GPT2_TRY(cudaMemcpyFromSymbol(count, tiles_recorded, sizeof(*count)));
  GPT2_TRY(cudaMemcpyFromSymbol(records, tile_records, min(*count, min(capacity, kMaxRecords)) * sizeof(TileRecord)));
  GPT2_TRY(cudaMemcpyToSymbol(tiles_recorded, &kNone, sizeof(kNone)));
  return cudaDeviceSynchronize();
}

#else

struct TileTimer : NoTimer {
  __device__ __forceinline__ TileTimer(bool, int, int) {}
};

#endif

}  // namespace gpt2::fused
