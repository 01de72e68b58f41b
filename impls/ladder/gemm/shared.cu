// Tiles in shared memory: a CTA fetches each operand once, and 32 threads use it.
//
// A CTA owns 32 × 32 outputs and takes K in blocks of 32. Each thread fetches one element of either operand. The first
// barrier says that the tiles are complete, and the second that nobody still reads them.
#include "stages.cuh"

constexpr int kSide = 32;

__global__ void __launch_bounds__(kSide* kSide) shared_gemm(const GemmArgs gemm) {
  __shared__ float x[kSide][kSide];
  __shared__ float weight[kSide][kSide];
  const auto [top, left] = gemm.corner(kSide, kSide);
  const int row = threadIdx.y;
  const int column = threadIdx.x;

  float acc = 0;
  for (int first = 0; first < gemm.k_size; first += kSide) {
    x[row][column] = float(gemm.read_x(top + row, first + column).at[0]);
    weight[row][column] = float(gemm.read_weight(first + row, left + column).at[0]);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kSide; ++k) acc += x[row][k] * weight[k][column];
    __syncthreads();
  }
  gemm.finish(top + row, left + column, &acc);
}

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream) {
  shared_gemm<<<gemm.tiles(kSide, kSide), dim3(kSide, kSide), 0, stream>>>(gemm);
  return cudaGetLastError();
}
