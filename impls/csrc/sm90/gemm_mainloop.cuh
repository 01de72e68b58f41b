// The GEMM's main loop for one tile: how the producer loads it, and how consumer warpgroups multiply it.
//
// A pipeline stage holds one K block (128 bytes wide) of both operands: kRows rows of activations, then kColumns rows
// of packed weights. The producer waits for an empty stage and has TMA fill it. A consumer waits for a full one and
// issues its wgmmas. Only then does it wait for the previous stage's wgmmas and release that stage, so the tensor cores
// always have work queued.
#pragma once

#include "../common/cta.cuh"
#include "../common/fragment.cuh"
#include "../common/gemm_loads.cuh"
#include "../common/pipeline.cuh"
#include "wgmma.cuh"

namespace gpt2::sm90 {

// A team is the kTeamSize consumer warpgroups that share a tile, split by rows. One team of two is the cooperative
// schedule. Two teams of one are ping-pong: they take alternate tiles and turns at the tensor cores, so that one's
// epilogue overlaps the other's main loop. A cluster either multicasts the weights to kMulticast tiles along M, or
// splits one tile's K among kSplitK CTAs.
template <int kTileM, int kTileN, int kWarpgroupsInTeam, int kTeamCount = 1, int kMulticastCtas = 1, int kSplitCtas = 1>
struct GemmTile {
  static constexpr int kRows = kTileM;
  static constexpr int kColumns = kTileN;
  static constexpr int kTeamSize = kWarpgroupsInTeam;
  static constexpr int kTeams = kTeamCount;
  static constexpr int kMulticast = kMulticastCtas;
  static constexpr int kSplitK = kSplitCtas;
  static constexpr int kCtasM = kMulticast;
  static constexpr int kCluster = kMulticast * kSplitK;
  static constexpr int kWarpStride = 16;
  static constexpr int kMmasM = kRows / kTeamSize / kWgmmaM;  // a warpgroup's wgmmas along M
  static constexpr int kThreadRows = 2 * kMmasM;              // rows that one thread has accumulators in
  static constexpr int kGroups = kColumns / kGroupColumns;
  static constexpr int kInputBytes = kRows * kBoxRowBytes;
  static constexpr int kWeightBytes = kColumns * kBoxRowBytes;
  static constexpr int kStageBytes = kInputBytes + kWeightBytes;
  // At most 96 accumulators a thread, which leaves as many registers for the epilogue to load into.
  static constexpr bool kHasSpareRegisters = kThreadRows * kGroups <= 12;
  static constexpr bool kInitOverlapsMainloop = false;
  using Slice = GemmTile;  // an epilogue takes all the columns at once
  static_assert(kMmasM >= 1 && kRows == kMmasM * kTeamSize * kWgmmaM && kColumns % kGroupColumns == 0);
  static_assert(kTeamSize * kTeams <= kConsumers);
  static_assert(kSplitK == 1 || (kMulticast == 1 && kTeams == 1));
};

// `early` and `wait_for_input` are as in load_k_blocks.
template <class Tile, class Pipeline, class WaitForInput>
__device__ __forceinline__ void load_tile(Pipeline& pipeline, typename Pipeline::State& state,
                                          const GemmOperands<Tile>& operands, const GemmProblem& problem, TileWork work,
                                          int multicast_rank, int early, WaitForInput wait_for_input) {
  const int rows = max(problem.rows - work.row, 0);
  const int columns = problem.layer.out - work.column;
  const int bytes = (min(rows, Tile::kRows) + min(columns, Tile::kColumns)) * kBoxRowBytes;
  const auto load_weight = [&](typename Pipeline::State to, int k_block) {
    const int skipped = multicast_rank * (Tile::kColumns / Tile::kMulticast);
    ptx::Mbarrier& full = pipeline.producer_acquire(to, bytes);
    operands.weight.template load<Tile::kMulticast>(pipeline.address(to) + Tile::kInputBytes + skipped * kBoxRowBytes,
                                                    full, (work.first_k_block + k_block) * kBoxWidth,
                                                    work.column + skipped, columns - skipped);
  };
  const auto load_input = [&](typename Pipeline::State to, int k_block) {
    operands.input.load(pipeline.address(to), pipeline.full[to.stage], (work.first_k_block + k_block) * kBoxWidth,
                        work.row, rows, problem.eviction);
  };
  load_k_blocks(state, work.k_blocks, early, load_weight, wait_for_input, load_input);
}

// Accumulates the tile's K blocks into `acc`. `team_rank` is the warpgroup's index in its team.
//
// Small tiles are bound by shared memory's bandwidth. So activations that the epilogue reads too are read once, into
// registers, from which wgmma takes them. Two sets of registers take turns, with half a K block each.
//
// on_issued() runs when only the last K block's wgmmas are outstanding.
template <class Tile, class Pipeline, class Thread, class OnIssued>
__device__ __forceinline__ void mainloop(Accumulator<Tile>& acc, Pipeline& pipeline, typename Pipeline::State& state,
                                         int k_blocks, int team_rank, Thread& thread, OnIssued on_issued) {
  constexpr int kMmaInputBytes = kWgmmaM * kBoxRowBytes;
  constexpr int kSteps = kBoxRowBytes / kKMajorStep, kBatch = Thread::kReadsInput ? kSteps / 2 : kSteps;
  [[maybe_unused]] ptx::MmaOperand rows[kSteps];
  auto previous = state;
  __builtin_assume(k_blocks > 0);  // or ptxas sees a path around the loop, and serialises the wgmmas
  acc.fence_operands();
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    const uint32_t input = pipeline.address(state) + team_rank * Tile::kMmasM * kMmaInputBytes;
    const uint32_t weight = pipeline.address(state) + Tile::kInputBytes;
    pipeline.consumer_wait(state);
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      if constexpr (Thread::kReadsInput) {
#pragma unroll
        for (int step = first; step < first + kBatch; ++step) rows[step] = load_input<Tile>(input, step);
#pragma unroll
        for (int step = first; step < first + kBatch; ++step) thread.on_input(rows[step]);
      }
      wgmma_fence();
#pragma unroll
      for (int step = first; step < first + kBatch; ++step) {
        const SmemDescriptor weights(weight, step * kKMajorStep);
#pragma unroll
        for (int m = 0; m < Tile::kMmasM; ++m) {
          if constexpr (Thread::kReadsInput) {
            wgmma(acc.registers[m], rows[step].quarters, weights);
          } else {
            const SmemDescriptor inputs(input, m * kMmaInputBytes + step * kKMajorStep);
            wgmma<true, LinearOperand>(acc.registers[m], inputs, weights);
          }
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && k_block) pipeline.template consumer_release<Tile::kMulticast>(previous);
    }
    previous = state;
    state.advance();
  }
  on_issued();
  wgmma_wait<0>();
  acc.fence_operands();
  pipeline.template consumer_release<Tile::kMulticast>(previous);
}

}  // namespace gpt2::sm90
