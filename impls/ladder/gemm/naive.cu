// A GEMM as it is defined, with a thread for each output.
//
// threadIdx.x picks the row, as the first index would in a loop. So the 32 lanes of a warp read x a whole row apart,
// and each of their loads fetches 32 sectors of 32 bytes to use one element of each.
#include "stages.cuh"

constexpr int kSide = 32;

__global__ void __launch_bounds__(kSide* kSide) naive_gemm(const GemmArgs gemm) {
  const auto [top, left] = gemm.corner(kSide, kSide);
  const int64_t row = top + threadIdx.x;
  const int column = left + threadIdx.y;
  if (row >= gemm.rows || column >= gemm.columns) return;

  float acc = 0;
  for (int64_t k = 0; k < gemm.k_size; ++k) {
    acc += float(gemm.x[row * gemm.k_size + k]) * float(gemm.weight[k * gemm.columns + column]);
  }
  gemm.finish(row, column, &acc);
}

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream) {
  naive_gemm<<<gemm.tiles(kSide, kSide), dim3(kSide, kSide), 0, stream>>>(gemm);
  return cudaGetLastError();
}
