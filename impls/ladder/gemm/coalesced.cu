// Coalesced loads: threadIdx.x picks the column, and nothing else differs from the naive kernel.
//
// Now a warp reads one element of x, which is broadcast, and 32 neighbours of a weight row, which share their sectors.
#include "stages.cuh"

constexpr int kSide = 32;

__global__ void __launch_bounds__(kSide* kSide) coalesced_gemm(const Product p) {
  const auto [top, left] = p.corner(kSide, kSide);
  const int64_t row = top + threadIdx.y;
  const int column = left + threadIdx.x;
  if (row >= p.rows || column >= p.columns) return;

  float sum = 0;
  for (int64_t k = 0; k < p.depth; ++k) sum += float(p.x[row * p.depth + k]) * float(p.weight[k * p.columns + column]);
  p.finish(row, column, &sum);
}

cudaError_t multiply(const Product& p, cudaStream_t stream) {
  coalesced_gemm<<<p.tiles(kSide, kSide), dim3(kSide, kSide), 0, stream>>>(p);
  return cudaGetLastError();
}
