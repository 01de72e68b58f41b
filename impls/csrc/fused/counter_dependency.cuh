// Tile-level dependencies between the megakernel's stages, through one counter for each stage and block of 64 rows.
//
// A warpgroup that has stored its part of some rows adds their number to the row block's counter. The row block is
// complete when the counter reaches its rows times the parts that make up a row.
#pragma once

#include "../common/cta.cuh"
#include "../sm90/named_barriers.cuh"
#include "grid_counters.cuh"
#include "trace.cuh"

namespace gpt2::fused {

// One block stage's counters, and how many parts make up a row. Without counters, it stands for the block's input or
// output.
struct StageProgress {
  Counter* row_blocks = nullptr;
  int parts = 0;
};

// What a block stage waits for, and what it signals.
struct StageDependencies {
  StageProgress operands, output;
  int rows;
  int first_cta;  // the CTA that takes its first tile, when all are resident
};

// qkv runs in two passes, so that it need not wait to learn which CTAs are resident. Each CTA first runs,
// speculatively, the tile that it has if all are. If they are not, that tile is not signalled, and the remainder pass
// covers every tile.
enum class Pass { kSpeculative, kRemainder, kAll };

// The Dependency of a block stage within the megakernel. common/scheduler.cuh describes the interface.
struct CounterDependency : StageDependencies {
  static constexpr int kEarlyKBlocks = 6;  // more than under PDL, since the waits are longer
  static constexpr bool kPrefetchesNextLayer = false;
  int stage;
  Pass pass;
  const ResidentCtas& resident;
  ptx::Mbarrier& resident_ready;

  template <int kCluster>
  __device__ __forceinline__ WorkerId worker_id() const {
    constexpr int kNoTile = 1 << 28;  // more than there are tiles
    const int rank = blockIdx.x % kCluster;
    if (pass == Pass::kSpeculative) return {int(blockIdx.x / kCluster), kNoTile, rank};
    resident_ready.wait(0);
    const int cta = resident.cta;
    const int ctas = resident.ctas;
    const int count = ctas / kCluster;
    if (ctas < gridDim.x) return {cta < 0 ? kNoTile : cta / kCluster, count, rank};
    const int index = (cta + (cta < first_cta ? ctas : 0) - first_cta) / kCluster;
    return {pass == Pass::kRemainder ? index + count : index, count, rank};
  }

  __device__ __forceinline__ TileTimer timer() const {
    return {threadIdx.x % kWarpgroup == 0, int(threadIdx.x / kWarpgroup) - 1, stage};
  }

  __device__ __forceinline__ void on_loads_issued() const {}

  __device__ __forceinline__ void wait_for_rows(int first_row, int end_row) const {
    if (!operands.row_blocks) return ptx::pdl_wait();
    const int first = first_row / kRowBlock;
    const int last = ceil_div(min(end_row, rows), kRowBlock) - 1;
    constexpr int kInFlight = 8;  // counters polled at once
#pragma unroll 1
    for (int top = last; top >= first; top -= kInFlight) {
      acquire_when([&] {
        unsigned seen[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) seen[i] = top - i >= first ? operands.row_blocks[top - i].load() : ~0u;
        bool complete = seen[0] >= min(kRowBlock, rows - top * kRowBlock) * operands.parts;
#pragma unroll
        for (int i = 1; i < kInFlight; ++i) complete &= seen[i] >= kRowBlock * operands.parts;
        return complete;
      });
    }
    ptx::fence_proxy_async_global();  // TMA is about to read what ordinary stores wrote
  }

  __device__ __forceinline__ void signal_rows(int first_row, int end_row) const {
    if (!output.row_blocks) return;
    ptx::named_sync(sm90::kTileStored0 - 1 + threadIdx.x / kWarpgroup, kWarpgroup);  // warpgroup 1 is consumer 0
    const int row_block = first_row / kRowBlock + threadIdx.x % kWarpgroup;
    const int stored = min(min(end_row, rows), (row_block + 1) * kRowBlock) - max(first_row, row_block * kRowBlock);
    resident_ready.wait(0);
    const bool counts = stored > 0 && (pass != Pass::kSpeculative || resident.ctas == gridDim.x);
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p red.release.gpu.add.u64 [%0], %1; }" ::"l"(
                     output.row_blocks + row_block),
                 "l"(uint64_t(stored)), "r"(int(counts))
                 : "memory");
  }
};

}  // namespace gpt2::fused
