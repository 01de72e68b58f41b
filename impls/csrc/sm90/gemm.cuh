// The Hopper GEMM: persistent, one CTA an SM, a producer warp feeding two consumer warpgroups.
//
// The producer runs ahead across tile boundaries, and requests its first weights before its input is ready.
// gemm_tile.cuh has the main loop, epilogue.cuh what surrounds it, and gemm_choice.cuh picks the tile.
#pragma once

#include <algorithm>

#include "../common/scheduler.cuh"
#include "epilogue.cuh"
#include "residual.cuh"
#include "split_k.cuh"

namespace gpt2::sm90 {

// A GEMM's barriers, for a ring that fits in kArenaBytes.
template <class Tile, int kArenaBytes>
struct GemmControl {
  static constexpr int kMostStages = 12;
  using Stages = Ring<std::min(kMostStages, kArenaBytes / Tile::kStageBytes), Tile::kStageBytes>;

  Inbox<Tile> inbox;
  Stages ring;
  ptx::Barrier turns[2];  // by team: the other has issued the last products of its tile

  __device__ __forceinline__ void init() {
    ring.init(4 * Tile::kTeam * Tile::kPeers), inbox.init();
    if constexpr (Tile::kTeams > 1) turns[0].init(4 * Tile::kTeam), turns[1].init(4 * Tile::kTeam);
  }
};

// One GEMM, as a kernel argument, with the loops that its two roles run.
template <class TileShape, class Epilogue>
struct Gemm {
  using Tile = TileShape;
  template <int kArenaBytes>
  using Control = GemmControl<Tile, kArenaBytes>;

  using Thread = typename Epilogue::template Thread<Tile>;

  Operands<Tile> operands;
  Problem problem = {nullptr, 0, {}, 0};
  TileOrder<Tile> order;
  Epilogue epilogue;
  QueuedResidual<Tile, typename Thread::Queued> residual;

  cudaError_t describe(const Problem& given, const Epilogue& given_epilogue) {
    problem = given, order = TileOrder<Tile>(given), epilogue = given_epilogue;
    if (order.steps < Tile::kSplit) return cudaErrorInvalidValue;
    GPT2_TRY(residual.describe(problem, epilogue));
    return operands.describe(problem);
  }

  int ctas() const { return order.tiles() * Tile::kCluster; }  // with one tile each

  __device__ __forceinline__ void prefetch_maps() const { operands.prefetch(), residual.prefetch(); }

  // Returns when the consumers have finished with the ring.
  template <class Control, class Link>
  __device__ __forceinline__ void produce(Control& control, const Link& link) const {
    const Seat seat = link.template seat<Tile::kCluster>();
    typename Control::Stages::Cursor at;
    static_assert(Control::Stages::kStages > decltype(residual)::kStages, "The tile is too large for its residual.");
    // More would hold up the first activations if they are ready already.
    constexpr int kEarlyBytes = 48 * 1024;
    int early = min(min(Control::Stages::kStages, Link::kEarlySteps), kEarlyBytes / Tile::kWeightBytes);
#pragma unroll 1
    for (int tile = seat.number; tile < order.tiles(); tile += seat.count, early = 0) {
      const TileWork work = order.work(tile, seat.rank, problem.upwards);
      load_tile<Tile>(control.ring, at, operands, problem, work, seat.rank % Tile::kPeers, early,
                      [&] { link.await_operands(work.row, work.row + Tile::kRows); });
      residual.load(control.ring, at, problem, work);
    }
    link.requested_all();
    control.ring.drain(at);
  }

  template <class Control, class Link>
  __device__ __forceinline__ void consume(Control& control, const Link& link, int consumer) const {
    if (consumer >= Tile::kTeam * Tile::kTeams) return;
    const Seat seat = link.template seat<Tile::kCluster>();
    const int team = Tile::kTeams > 1 ? consumer : 0, member = Tile::kTeam > 1 ? consumer : 0;
    typename Control::Stages::Cursor at;
    const int stages_a_tile = order.steps + residual.kStages;
    at.advance(team * stages_a_tile);
    uint32_t round = 0;
#pragma unroll 1
    for (int tile = seat.number + team * seat.count; tile < order.tiles(); tile += Tile::kTeams * seat.count, ++round) {
      auto stopwatch = link.stopwatch();
      const TileWork work = order.work(tile, seat.rank, problem.upwards);
      const int first_row = work.row + member * Tile::kBands * kMmaRows, end_row = first_row + Tile::kBands * kMmaRows;
      const Place<Tile> place(first_row, work.column, seat.rank, problem.rows, problem.layer.out);
      Thread thread(epilogue, problem.layer, place);
      Accumulators<Tile> sums;
      sums.for_each_octet([&](int line, int group, float (&values)[8]) { thread.start(line, group, values); });
      // The first team starts without waiting.
      if constexpr (Tile::kTeams > 1) sums.pin(), control.turns[team].wait((round ^ team ^ 1) & 1);
      control.ring.await(at);
      ptx::await_inputs();  // over already, since the producer waited for it, but owed by every thread that reads or
                            // writes
      stopwatch.start();
      thread.fetch();
      const auto pass_turn = [&] {
        residual.await(control.ring, at);
        if (Tile::kTeams > 1 && threadIdx.x % kWarp == 0) control.turns[team ^ 1].arrive();
      };
      multiply_tile(
          sums, control.ring, at, work.steps, member, [&](uint32_t input, auto retire) { thread.watch(input, retire); },
          pass_turn);
      residual.add_to(sums, control.ring, at, member);
      control.inbox.exchange(sums, place, round, tile + seat.count < order.tiles());
      thread.settle();
      sums.for_each_octet([&](int line, int group, float (&values)[8]) { thread.finish(line, group, values); });
      thread.end(sums);
      link.publish(first_row, end_row);
      stopwatch.stop(first_row, work.column);
      if constexpr (Tile::kTeams > 1) at.advance(stages_a_tile);  // past the other team's tile
    }
  }
};

}  // namespace gpt2::sm90
