// The GEMM for few rows, as in decode, where the time is latency and not arithmetic.
//
// A CTA has a few output columns, and loads their weights into registers before its PDL wait. The card holds about
// three such kernels at once, so weights stream in while earlier kernels run. Behind the wait come one trip to L2 for
// the activations, a few mma.sync and one reduction through shared memory. Each instruction there adds to the block's
// time, so addresses are computed before the wait.
//
// The weights are the MMA's A operand and the rows its N. The warps split K in chunks of 32. A lane holds eight
// neighbouring values of a chunk, where mma.sync expects two pairs in each of two steps. The order along K does not
// matter, since both operands have the same.
#pragma once

#include "../pack.cuh"
#include "../shared_memory.cuh"
#include "warp_sums.cuh"

namespace gpt2 {

// A longer K takes several passes, of which only the first has its weights early.
template <int kRowCount, int kColumnCount, int kDepth, int kWarpCount, int kResident>
struct SkinnyTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kTileK = kDepth;
  static constexpr int kWarps = kWarpCount, kCtasPerSm = kResident;
  static constexpr int kChunkK = 32;
  static constexpr int kChunkStride = kWarps * kChunkK;  // between two chunks of one warp
  static constexpr int kChunks = kTileK / kChunkStride;
  static constexpr int kMmasM = ceil_div(kColumns, 16), kMmasN = kRows / 8;
  // With eight columns, the MMA's lower half has the same columns' second step.
  static constexpr bool kFolded = kColumns == 8;
  // Whether a chunk's two steps have accumulators of their own, which halves a chain of dependent MMAs.
  static constexpr bool kTwoChains = kFolded || kMmasM * kMmasN == 1;
  static_assert(kChunks * kChunkStride == kTileK);
};

// A warp's share of one pass's weights.
template <class Tile>
using SkinnyOperands = ptx::MmaOperand[Tile::kChunks][Tile::kMmasM][Tile::kFolded ? 1 : 2];

// Loads them from global memory.
template <class Tile>
struct SkinnyWeights {
  SkinnyOperands<Tile> operands;

  // `column` and `k` are this lane's first. It undoes the permutation of pack.cuh.
  __device__ __forceinline__ SkinnyWeights(const PackedLinear& layer, unsigned column, int k) {
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const bool inside = chunk * Tile::kChunkStride < layer.in - k;
      // The mask changes nothing. It makes ptxas put the words in the MMA's order now, and not behind the wait.
      uint32_t mask = inside ? ~0u : 0;
      ptx::materialise(mask);
#pragma unroll
      for (int m = 0; m < Tile::kMmasM; ++m) {
        Vec8<Operand> halves[2] = {};
#pragma unroll
        for (int half = 0; half < 2 - Tile::kFolded; ++half) {
          const size_t packed = permuted_in_group(column + 16 * m + 8 * half);
          ptx::load_evict_first_if(inside, halves[half],
                                   layer.weight() + packed * layer.in + k + chunk * Tile::kChunkStride);
        }
#pragma unroll
        for (int step = 0; step < 2 - Tile::kFolded; ++step) {
          const uint32_t* upper = halves[0].words + 2 * step;
          const uint32_t* lower = Tile::kFolded ? halves[0].words + 2 : halves[1].words + 2 * step;
          operands[chunk][m][step] = {upper[0] & mask, lower[0] & mask, upper[1] & mask, lower[1] & mask};
          ptx::fence_operand(operands[chunk][m][step].quarters);
        }
      }
    }
  }
};

// One warp's sums over its share of K.
template <class Tile, bool kMoments>
struct SkinnyAccumulator {
  using Sums = WarpSums<Tile>;
  float acc[1 + Tile::kTwoChains][Tile::kMmasM][Tile::kMmasN][4] = {};
  // The rows times themselves, with their sums of squares on the diagonal, above ones times the rows.
  float moments[Tile::kMmasN][4] = {};

  __device__ __forceinline__ void multiply(const SkinnyOperands<Tile>& weights,
                                           const Vec8<Operand> (&x)[Tile::kChunks][Tile::kMmasN]) {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kChunks; ++i) {
      const int chunk = i / 2, step = i % 2;
#pragma unroll
      for (int n = 0; n < Tile::kMmasN; ++n) {
        const uint32_t* b = x[chunk][n].words + 2 * step;
#pragma unroll
        for (int m = 0; m < Tile::kMmasM; ++m) {
          float* sums = acc[Tile::kTwoChains ? step : 0][m][n];
          ptx::mma_sync<Operand>(sums, sums + 2, weights[chunk][m][Tile::kFolded ? 0 : step], b[0], b[1]);
        }
        if constexpr (kMoments) {
          ptx::mma_sync<Operand>(moments[n], moments[n] + 2, {b[0], kOnes, b[1], kOnes}, b[0], b[1]);
        }
      }
    }
  }

  // `first_row` is where row 2 (lane mod 4) of this warp lies in shared memory.
  __device__ __forceinline__ void store(uint32_t first_row, unsigned lane) const {
    const unsigned column = lane / 4;
#pragma unroll
    for (int n = 0; n < Tile::kMmasN; ++n) {
#pragma unroll
      for (int i = 0; i < Tile::kColumns / 4; ++i) {
        float sum = acc[0][i / 4][n][i % 4];
        if constexpr (Tile::kTwoChains) sum += acc[1][i / 4][n][Tile::kFolded ? i + 2 : i % 4];
        ptx::store_shared(first_row + (8 * n + i % 2) * Sums::kRowBytes + (column + i / 2 * 8) * sizeof(float), sum);
      }
      if (kMoments && lane % 4 == column / 2) {
        const float2 diagonal =
            column % 2 ? float2{moments[n][3], moments[n][1]} : float2{moments[n][2], moments[n][0]};
        ptx::store_shared(first_row + (8 * n + column % 2) * Sums::kRowBytes + Sums::kMomentsOffset, diagonal);
      }
    }
  }
};

// The GEMM as an Op. The grid has a CTA for each tile.
template <class Tile, class Epilogue>
struct SkinnyGemm {
  using Pair = typename Epilogue::Pair;
  using Sums = WarpSums<Tile>;
  static constexpr int kCtaThreads = Tile::kWarps * kWarp, kCtasPerSm = Tile::kCtasPerSm;
  static constexpr int kSharedBytes = Sums::kBytes;
  static_assert(Tile::kRows * Tile::kColumns / 2 <= kCtaThreads, "A thread finishes one pair of outputs.");

  GemmProblem problem;
  Epilogue epilogue;

  dim3 grid() const { return dim3(problem.layer.out / Tile::kColumns, ceil_div(problem.rows, Tile::kRows)); }

  __device__ __forceinline__ void run() const {
    const PackedLinear& layer = problem.layer;
    const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const unsigned first_column = blockIdx.x * Tile::kColumns, first_row = blockIdx.y * Tile::kRows;
    if (layer.in > Tile::kTileK && first_row == 0 && threadIdx.x == 0) {  // for the later passes
      ptx::prefetch_to_l2(layer.weight() + size_t(first_column) * layer.in,
                          Tile::kColumns * layer.in * sizeof(Operand));
    }
    ptx::pdl_launch_dependents();

    // The two outputs that this thread finishes.
    const unsigned row = threadIdx.x / (Tile::kColumns / 2), column = threadIdx.x % (Tile::kColumns / 2) * 2;
    int finishes = row < Tile::kRows && first_row + row < problem.rows;
    Pair pair(epilogue, layer, first_row + row, first_column + column);
    const uint32_t shared = ptx::shared_address(dynamic_shared);
    uint32_t stored_row = shared + warp * Sums::kWarpBytes + lane % 4 * 2 * Sums::kRowBytes;
    uint32_t finished_row = shared + row * Sums::kRowBytes;
    ptx::materialise(finishes, stored_row, finished_row);

    SkinnyAccumulator<Tile, Pair::kNeedsMoments> acc;
    int left = 0;
#pragma unroll 1
    do {
      const int k = left + warp * Tile::kChunkK + lane % 4 * 8;
      const SkinnyWeights<Tile> weights(layer, first_column + lane / 4, k);
      Vec8<Operand> x[Tile::kChunks][Tile::kMmasN] = {};
      wait_and_load(x, first_row + lane / 4, k);
      pair.fetch(finishes);
      acc.multiply(weights.operands, x);
      left += Tile::kTileK;
    } while (left < layer.in);
    acc.store(stored_row, lane);
    __syncthreads();

    if (finishes) Sums::finish(pair, finished_row, column);
  }

 private:
  // `row` and `k` are this lane's first. What lies outside the matrix stays zero.
  __device__ __forceinline__ void wait_and_load(Vec8<Operand> (&x)[Tile::kChunks][Tile::kMmasN], int row, int k) const {
    const Operand* from[Tile::kMmasN];
    int remaining[Tile::kMmasN];
#pragma unroll
    for (int n = 0; n < Tile::kMmasN; ++n) {
      from[n] = problem.x + (row + 8 * n) * problem.layer.in + k;
      remaining[n] = row + 8 * n < problem.rows ? problem.layer.in - k : 0;
      ptx::materialise(from[n], remaining[n]);
#pragma unroll
      for (auto& chunk : x) ptx::fence_operand(chunk[n].words);
    }
    ptx::pdl_wait_in_place(problem.layer.in);
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const int offset = chunk * Tile::kChunkStride;
#pragma unroll
      for (int n = 0; n < Tile::kMmasN; ++n)
        ptx::load_streaming_if(offset < remaining[n], x[chunk][n], from[n] + offset);
    }
  }
};

template <class Kernel, class Tile, class Epilogue>
cudaError_t launch_skinny_gemm(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  using Op = SkinnyGemm<Tile, Epilogue>;
  const Op op = {problem, epilogue};
  return launch<Kernel::template of<Op>, Op::kSharedBytes>({op.grid(), Op::kCtaThreads, stream}, op);
}

}  // namespace gpt2
