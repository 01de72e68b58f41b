// The definition of a matrix product, with a thread for each output.
//
// threadIdx.x picks the row, as the first index would in a loop. So the 32 lanes of a warp read x a whole row apart,
// and each of their loads fetches 32 sectors of 32 bytes to use one element of each.
#include "stages.cuh"

constexpr int kSide = 32;

__global__ void __launch_bounds__(kSide* kSide) naive_gemm(const Product p) {
  const auto [top, left] = p.corner(kSide, kSide);
  const int64_t row = top + threadIdx.x;
  const int column = left + threadIdx.y;
  if (row >= p.rows || column >= p.columns) return;

  float sum = 0;
  for (int64_t k = 0; k < p.depth; ++k) sum += float(p.x[row * p.depth + k]) * float(p.weight[k * p.columns + column]);
  p.finish(row, column, &sum);
}

cudaError_t multiply(const Product& p, cudaStream_t stream) {
  naive_gemm<<<p.tiles(kSide, kSide), dim3(kSide, kSide), 0, stream>>>(p);
  return cudaGetLastError();
}
