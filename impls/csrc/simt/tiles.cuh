// Register tiles for fp32 GEMMs on the CUDA cores.
//
// A CTA is a grid of 16 × 8 threads. A thread owns every 16th row of a tile, and every 8th vector of four columns. Both
// operands are read 16 bytes at a time, the left one along K, so neither has to be transposed on its way in.
#pragma once

#include "../common/portable/copy.cuh"

namespace gpt2::simt {

using namespace portable;

constexpr int kThreadsDown = 16;
constexpr int kThreadsAcross = 8;
constexpr int kCtaThreads = kThreadsDown * kThreadsAcross;
constexpr int kVec = kPerChunk<float>;

// A warp is 4 × 8 threads. Its lowest lane bit picks the row and the next ones the column, so that for either operand
// close neighbours ask for the same 16 bytes, which shared memory serves as one.
constexpr int kAcrossSpacing = 2;
__device__ __forceinline__ int thread_row() { return threadIdx.x / 16 * 2 + threadIdx.x % 2; }
__device__ __forceinline__ int thread_column() { return threadIdx.x / kAcrossSpacing % kThreadsAcross; }

// One chunk of padding puts the same column of neighbouring rows on different banks.
template <int kRowCount, int kColumnCount>
struct alignas(kChunkBytes) PaddedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  float at[kRows][kColumns + kVec];

  __device__ __forceinline__ void* chunk(int row, int chunk) { return &at[row][chunk * kVec]; }
};

// A CTA's kRows × kColumns accumulators. A thread's acc[i][j] belongs to row(i) and column(j).
template <int kRows, int kColumns>
struct Accumulator {
  static_assert(kRows % kThreadsDown == 0 && kColumns % (kThreadsAcross * kVec) == 0 && kRows * kColumns > 0,
                "block_m must be a multiple of 16, and block_n of 32.");
  static constexpr int kOwnRows = kRows / kThreadsDown;
  static constexpr int kOwnColumns = kColumns / kThreadsAcross;
  float acc[kOwnRows][kOwnColumns] = {};

  __device__ __forceinline__ static int row(int i) { return i * kThreadsDown + thread_row(); }
  __device__ __forceinline__ static int column(int j) {
    return (j / kVec * kThreadsAcross + thread_column()) * kVec + j % kVec;
  }

  // Adds a · b.
  template <int kK>
  __device__ __forceinline__ void add(const PaddedTile<kRows, kK>& a, const PaddedTile<kK, kColumns>& b) {
#pragma unroll 4
    for (int first = 0; first < kK; first += kVec) {
      float left[kOwnRows][kVec];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) load(&a.at[row(i)][first], left[i]);
#pragma unroll
      for (int k = 0; k < kVec; ++k) {
#pragma unroll
        for (int j = 0; j < kOwnColumns; j += kVec) {
          float right[kVec];
          load(&b.at[first + k][column(j)], right);
#pragma unroll
          for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
            for (int n = 0; n < kVec; ++n) acc[i][j + n] = fmaf(left[i][k], right[n], acc[i][j + n]);
          }
        }
      }
    }
  }

  // The four accumulators from acc[i][j] on, which are neighbours in the tile.
  __device__ __forceinline__ void get_vec(int i, int j, float (&vec)[kVec]) const {
#pragma unroll
    for (int n = 0; n < kVec; ++n) vec[n] = acc[i][j + n];
  }
};

}  // namespace gpt2::simt
