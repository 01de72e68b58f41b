// Register tiles for fp32 products on the CUDA cores.
//
// A CTA is a grid of 16 × 8 threads. A thread owns every 16th row of a tile, and every 8th run of four columns. Both
// operands are read 16 bytes at a time, the left one along the depth, so neither has to be transposed on its way in.
#pragma once

#include "../common/portable/copy.cuh"

namespace gpt2::simt {

using namespace portable;

constexpr int kThreadsDown = 16, kThreadsAcross = 8, kCtaThreads = kThreadsDown * kThreadsAcross;
constexpr int kRun = kPerChunk<float>;

// A warp is 4 × 8 threads. Its lowest lane bit picks the row and the next ones the column, so that for either operand
// close neighbours ask for the same 16 bytes, which shared memory serves as one.
constexpr int kAcrossSpacing = 2;
__device__ __forceinline__ int thread_row() { return threadIdx.x / 16 * 2 + threadIdx.x % 2; }
__device__ __forceinline__ int thread_column() { return threadIdx.x / kAcrossSpacing % kThreadsAcross; }

// One chunk of padding puts the same column of neighbouring rows on different banks.
template <int kRowCount, int kColumnCount>
struct alignas(kChunkBytes) PaddedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  float at[kRows][kColumns + kRun];

  __device__ __forceinline__ void* chunk(int row, int chunk) { return &at[row][chunk * kRun]; }
};

// A CTA's kRows × kColumns sums. A thread holds sums[i][j] of row(i) and column(j).
template <int kRows, int kColumns>
struct Accumulator {
  static_assert(kRows % kThreadsDown == 0 && kColumns % (kThreadsAcross * kRun) == 0 && kRows * kColumns > 0,
                "block_m must be a multiple of 16, and block_n of 32.");
  static constexpr int kOwnRows = kRows / kThreadsDown, kOwnColumns = kColumns / kThreadsAcross;
  float sums[kOwnRows][kOwnColumns] = {};

  __device__ __forceinline__ static int row(int i) { return i * kThreadsDown + thread_row(); }
  __device__ __forceinline__ static int column(int j) {
    return (j / kRun * kThreadsAcross + thread_column()) * kRun + j % kRun;
  }

  // Adds a · b.
  template <int kDepth>
  __device__ __forceinline__ void add(const PaddedTile<kRows, kDepth>& a, const PaddedTile<kDepth, kColumns>& b) {
#pragma unroll 4
    for (int first = 0; first < kDepth; first += kRun) {
      float left[kOwnRows][kRun];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) load(&a.at[row(i)][first], left[i]);
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
#pragma unroll
        for (int j = 0; j < kOwnColumns; j += kRun) {
          float right[kRun];
          load(&b.at[first + k][column(j)], right);
#pragma unroll
          for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
            for (int n = 0; n < kRun; ++n) sums[i][j + n] = fmaf(left[i][k], right[n], sums[i][j + n]);
          }
        }
      }
    }
  }

  // The four sums from sums[i][j] on, which are neighbours in the tile.
  __device__ __forceinline__ void get_run(int i, int j, float (&run)[kRun]) const {
#pragma unroll
    for (int n = 0; n < kRun; ++n) run[n] = sums[i][j + n];
  }
};

}  // namespace gpt2::simt
