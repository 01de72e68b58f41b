// Tiles in registers: a thread owns 8 × 8 outputs, so 16 values from shared memory feed 64 multiply-adds.
//
// A CTA of 16 × 8 threads owns 128 × 64 outputs and walks the depth 16 at a time. A thread has every 16th row and
// every 8th column, so that the lanes of a warp read neighbouring banks.
#include "stages.cuh"

constexpr int kRows = 128, kColumns = 64, kDepth = 16;
constexpr int kOwn = 8, kDown = kRows / kOwn, kAcross = kColumns / kOwn, kThreads = kDown * kAcross;

__global__ void __launch_bounds__(kThreads) register_gemm(const Product p) {
  __shared__ float x[kRows][kDepth + 1];  // the padding puts a column's rows on different banks
  __shared__ float weight[kDepth][kColumns];
  const auto [top, left] = p.corner(kRows, kColumns);
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross;

  float sums[kOwn][kOwn] = {};
  for (int first = 0; first < p.depth; first += kDepth) {
#pragma unroll
    for (int pass = 0; pass < kRows * kDepth; pass += kThreads) {
      const int i = (pass + threadIdx.x) / kDepth, k = threadIdx.x % kDepth;
      x[i][k] = float(p.read_x(top + i, first + k).at[0]);
    }
#pragma unroll
    for (int pass = 0; pass < kDepth * kColumns; pass += kThreads) {
      const int k = (pass + threadIdx.x) / kColumns, j = threadIdx.x % kColumns;
      weight[k][j] = float(p.read_weight(first + k, left + j).at[0]);
    }
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      float a[kOwn], b[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) a[i] = x[row + i * kDown][k], b[i] = weight[k][column + i * kAcross];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
#pragma unroll
        for (int j = 0; j < kOwn; ++j) sums[i][j] += a[i] * b[j];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) p.finish(top + row + i * kDown, left + column + j * kAcross, &sums[i][j]);
  }
}

cudaError_t multiply(const Product& p, cudaStream_t stream) {
  register_gemm<<<p.tiles(kRows, kColumns), kThreads, 0, stream>>>(p);
  return cudaGetLastError();
}
