// Tiles in registers: a thread owns 8 × 8 outputs, so 16 values from shared memory feed 64 multiply-adds.
//
// A CTA of 16 × 8 threads owns 128 × 64 outputs and takes K in blocks of 16. A thread has every 16th row and every 8th
// column, so that the lanes of a warp read neighbouring banks.
#include "stages.cuh"

constexpr int kRows = 128, kColumns = 64, kBlockK = 16;
constexpr int kOwn = 8;
constexpr int kDown = kRows / kOwn;
constexpr int kAcross = kColumns / kOwn;
constexpr int kThreads = kDown * kAcross;

__global__ void __launch_bounds__(kThreads) register_gemm(const GemmArgs gemm) {
  __shared__ float x[kRows][kBlockK + 1];  // the padding puts a column's rows on different banks
  __shared__ float weight[kBlockK][kColumns];
  const auto [top, left] = gemm.corner(kRows, kColumns);
  const int row = threadIdx.x / kAcross;
  const int column = threadIdx.x % kAcross;

  float acc[kOwn][kOwn] = {};
  for (int first = 0; first < gemm.k_size; first += kBlockK) {
#pragma unroll
    for (int pass = 0; pass < kRows * kBlockK; pass += kThreads) {
      const int i = (pass + threadIdx.x) / kBlockK;
      const int k = threadIdx.x % kBlockK;
      x[i][k] = float(gemm.read_x(top + i, first + k).at[0]);
    }
#pragma unroll
    for (int pass = 0; pass < kBlockK * kColumns; pass += kThreads) {
      const int k = (pass + threadIdx.x) / kColumns;
      const int j = threadIdx.x % kColumns;
      weight[k][j] = float(gemm.read_weight(first + k, left + j).at[0]);
    }
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kBlockK; ++k) {
      float a[kOwn], b[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        a[i] = x[row + i * kDown][k];
        b[i] = weight[k][column + i * kAcross];
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
#pragma unroll
        for (int j = 0; j < kOwn; ++j) acc[i][j] += a[i] * b[j];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) gemm.finish(top + row + i * kDown, left + column + j * kAcross, &acc[i][j]);
  }
}

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream) {
  register_gemm<<<gemm.tiles(kRows, kColumns), kThreads, 0, stream>>>(gemm);
  return cudaGetLastError();
}
