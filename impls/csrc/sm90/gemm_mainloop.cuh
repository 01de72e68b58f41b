// One tile of a GEMM: how a producer loads it and how a team of consumer warpgroups multiplies it.
//
// A ring stage holds 64 columns of both operands: kRows rows of activations, then kColumns rows of packed weights.
// The producer waits for a free stage and has TMA fill it. A consumer waits for a full one, issues its wgmmas, and
// frees the stage before that once its own wgmmas have finished, so the tensor cores always have work queued.
#pragma once

#include "../common/pipeline.cuh"
#include "../common/tile_order.cuh"
#include "cta.cuh"
#include "pack.cuh"
#include "wgmma.cuh"

namespace gpt2::sm90 {

// kTeam warpgroups share a tile, split by rows. With kTeams = 2, two teams take alternate tiles and turns at the tensor
// cores, so that one's epilogue hides under the other's products. A cluster either multicasts the weights to kPeers
// tiles above one another, or splits one tile's sum kSplit ways.
template <int kTileRows, int kTileColumns, int kTeamSize, int kTeamCount = 1, int kPeerCount = 1, int kSplitWays = 1>
struct Tile {
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kTeam = kTeamSize, kTeams = kTeamCount;
  static constexpr int kPeers = kPeerCount, kSplit = kSplitWays, kCluster = kPeers * kSplit;
  static constexpr int kBands = kRows / kTeam / kMmaRows;  // wgmmas above one another in one warpgroup
  static constexpr int kLines = 2 * kBands;                // rows that one thread has accumulators in
  static constexpr int kGroups = kColumns / kGroup;
  static constexpr int kInputBytes = kRows * kSlabRowBytes, kWeightBytes = kColumns * kSlabRowBytes;
  static constexpr int kStageBytes = kInputBytes + kWeightBytes;
  static constexpr bool kRoomy = kLines * kGroups <= 12;  // at most 96 accumulators a thread, so as many to spare
  static_assert(kBands >= 1 && kRows == kBands * kTeam * kMmaRows && kColumns % kGroup == 0);
  static_assert(kTeam * kTeams <= kConsumers);
  static_assert(kSplit == 1 || (kPeers == 1 && kTeams == 1));
};

template <class Tile>
struct Operands {
  BoxedMatrix<Tile::kRows> input;
  BoxedMatrix<Tile::kColumns / Tile::kPeers> weight;

  cudaError_t describe(const Problem& problem) {
    GPT2_TRY(input.describe(problem.x, problem.rows, problem.layer.in));
    return weight.describe(problem.layer.weight(), problem.layer.out, problem.layer.in);
  }

  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_map(weight.whole), ptx::prefetch_map(input.whole), ptx::prefetch_map(weight.last),
        ptx::prefetch_map(input.last);
  }
};

// The weights of the first `early` steps are requested before `await_input` is called, and activations only after.
template <class Tile, class Ring, class Await>
__device__ __forceinline__ void load_tile(Ring& ring, typename Ring::Cursor& at, const Operands<Tile>& operands,
                                          const Problem& problem, TileWork work, int peer, int early,
                                          Await await_input) {
  const int rows = max(problem.rows - work.row, 0), columns = problem.layer.out - work.column;
  const int bytes = (min(rows, Tile::kRows) + min(columns, Tile::kColumns)) * kSlabRowBytes;
  const auto load_weight = [&](typename Ring::Cursor to, int step) {
    const int skipped = peer * (Tile::kColumns / Tile::kPeers);
    operands.weight.template load<Tile::kPeers>(ring.address(to) + Tile::kInputBytes + skipped * kSlabRowBytes,
                                                ring.acquire(to, bytes), (work.first_step + step) * kSlabWidth,
                                                work.column + skipped, columns - skipped);
  };
  auto ahead = at;
#pragma unroll 1
  for (int step = 0; step < min(early, work.steps); ++step, ahead.advance()) load_weight(ahead, step);
  await_input();
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, at.advance()) {
    if (step >= early) load_weight(at, step);
    operands.input.load(ring.address(at), ring.full[at.stage], (work.first_step + step) * kSlabWidth, work.row, rows,
                        problem.keep);
  }
}

// One thread's accumulators, seen as octets: eight neighbouring outputs in one of its lines and one column group.
template <class Tile>
struct Accumulators {
  float bands[Tile::kBands][Tile::kColumns / 2];

  // Calls visit(line, group, values) on each octet, which may change the values.
  template <class Visit>
  __device__ __forceinline__ void for_each_octet(Visit visit) {
#pragma unroll
    for (int group = 0; group < Tile::kGroups; ++group) {
#pragma unroll
      for (int line = 0; line < Tile::kLines; ++line) {
        const auto cell = [&](int i) -> float& {
          return bands[line / 2][16 * group + i / 2 * 4 + line % 2 * 2 + i % 2];
        };
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = cell(i);
        visit(line, group, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) cell(i) = values[i];
      }
    }
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (auto& band : bands) ptx::fence_operand(band);
  }
};

// Adds the tile's products to `sums`. `member` is the warpgroup's place in its team. `watch` gets the address of this
// warpgroup's activations in each stage while the tensor cores work on them, and must call `retire` to free the
// stage before. A pause there is a wait that returns at once, but which ptxas cannot move work across.
// `issued` runs when only the last step's products are outstanding.
template <class Tile, class Ring, class Watch, class Issued>
__device__ __forceinline__ void multiply_tile(Accumulators<Tile>& sums, Ring& ring, typename Ring::Cursor& at,
                                              int steps, int member, Watch watch, Issued issued) {
  constexpr int kBandBytes = kMmaRows * kSlabRowBytes;
  auto previous = at;
  __builtin_assume(steps > 0);  // or ptxas sees a path around the loop, and serialises the wgmmas
  sums.pin();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t input = ring.address(at) + member * Tile::kBands * kBandBytes;
    const uint32_t weight = ring.address(at) + Tile::kInputBytes;
    ring.await(at);
    mma_begin();
#pragma unroll
    for (int k = 0; k < kSlabRowBytes; k += kStepAlongRow) {
#pragma unroll
      for (int band = 0; band < Tile::kBands; ++band) {
        mma(sums.bands[band], Descriptor(input, band * kBandBytes + k), Descriptor(weight, k));
      }
    }
    mma_commit();
    watch(input, [&](bool pause) {
      mma_wait<1>();
      if (step) ring.template release<Tile::kPeers>(previous);
      if (pause) ring.await(at);
    });
    previous = at;
    at.advance();
  }
  issued();
  mma_wait<0>();
  sums.pin();
  ring.template release<Tile::kPeers>(previous);
}

}  // namespace gpt2::sm90
