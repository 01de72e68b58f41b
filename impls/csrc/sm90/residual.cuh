// A large tile's residual, which comes through the ring behind the tile's last step.
//
// The rings leave L1 little room for loads in flight, and a large tile leaves no registers for them. TMA needs neither,
// and by the time that the last products have finished the residual has landed.
#pragma once

#include "gemm_mainloop.cuh"

namespace gpt2::sm90 {

// `Stream` is the residual's type, or void if it does not come this way.
template <class Tile, class Stream>
struct QueuedResidual {
  static constexpr int kWords = sizeof(Stream) / sizeof(Operand);  // TMA sees every matrix as one of operands
  static constexpr int kSlabColumns = kSlabWidth / kWords, kSlabs = ceil_div(Tile::kColumns, kSlabColumns);
  static constexpr int kSlabsInStage = Tile::kStageBytes / Tile::kInputBytes, kStages = ceil_div(kSlabs, kSlabsInStage);
  static_assert(Tile::kSplit == 1);
  BoxedMatrix<Tile::kRows> matrix;

  template <class Epilogue>
  cudaError_t describe(const Problem& problem, const Epilogue& epilogue) {
    const auto* words = reinterpret_cast<const Operand*>(epilogue.residual);
    return matrix.describe(words, problem.rows, problem.layer.out * kWords);
  }

  __device__ __forceinline__ void prefetch() const { ptx::prefetch_map(matrix.whole), ptx::prefetch_map(matrix.last); }

  template <class Ring>
  __device__ __forceinline__ void load(Ring& ring, typename Ring::Cursor& at, const Problem& problem,
                                       TileWork work) const {
    const int rows = max(problem.rows - work.row, 0);
    const int slabs = min(kSlabs, ceil_div(problem.layer.out - work.column, kSlabColumns));
#pragma unroll 1
    for (int first = 0; first < kSlabs; first += kSlabsInStage, at.advance()) {
      const int count = max(min(slabs - first, kSlabsInStage), 0);
      ptx::Barrier& landed = ring.acquire(at, count * min(rows, Tile::kRows) * kSlabRowBytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int column = work.column * kWords + (first + i) * kSlabWidth;
        matrix.load(ring.address(at) + i * Tile::kInputBytes, landed, column, work.row, rows);
      }
    }
  }

  // A team calls this before it passes the turn. The other team will wait for these slots' next lap, and a barrier can
  // tell that from the lap before this one only once this one has landed.
  template <class Ring>
  __device__ __forceinline__ void await(Ring& ring, typename Ring::Cursor at) const {
#pragma unroll
    for (int i = 0; i < kStages; ++i, at.advance()) ring.await(at);
  }

  // After `await`. `member` is the warpgroup's place in its team.
  template <class Ring>
  __device__ __forceinline__ void add_to(Accumulators<Tile>& sums, Ring& ring, typename Ring::Cursor& at,
                                         int member) const {
    constexpr int kGroupsInSlab = kSlabColumns / kGroup, kGroupsInStage = kGroupsInSlab * kSlabsInStage;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x % kWarpgroup / kWarp;
    const int first_row = member * Tile::kBands * kMmaRows + 16 * warp + lane / 4;
    const uint32_t own = first_row * kSlabRowBytes + (lane % 4 * kWords ^ lane / 4) * 16;  // under the swizzle
    sums.for_each_octet([&](int line, int group, float (&values)[8]) {
      const uint32_t rows = ring.address(at) + group % kGroupsInStage / kGroupsInSlab * Tile::kInputBytes +
                            (line / 2 * kMmaRows + line % 2 * 8) * kSlabRowBytes;
      Octet<Operand> chunks[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        chunks[i] = ptx::load_shared(rows + (own ^ (group % kGroupsInSlab * 64 + i * 16)));
      float residual[8];
      reinterpret_cast<const Octet<Stream>&>(chunks).unpack(residual);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += residual[i];
      if (line == Tile::kLines - 1 && (group == Tile::kGroups - 1 || (group + 1) % kGroupsInStage == 0)) {
        ptx::fence_proxy_async_shared();  // the loads, before TMA writes here again
        __syncwarp();
        ring.template release<Tile::kPeers>(at), at.advance();
      }
    });
  }
};

template <class Tile>
struct QueuedResidual<Tile, void> {
  static constexpr int kStages = 0;

  template <class Epilogue>
  cudaError_t describe(const Problem&, const Epilogue&) {
    return cudaSuccess;
  }

  __device__ __forceinline__ void prefetch() const {}
  template <class... Unused>
  __device__ __forceinline__ void load(Unused&&...) const {}
  template <class... Unused>
  __device__ __forceinline__ void await(Unused&&...) const {}
  template <class... Unused>
  __device__ __forceinline__ void add_to(Unused&&...) const {}
};

}  // namespace gpt2::sm90
