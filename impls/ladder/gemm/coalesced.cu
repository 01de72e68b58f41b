// Coalesced loads: threadIdx.x picks the column, and nothing else differs from the naive kernel.
//
// Now a warp reads one element of x, which is broadcast, and 32 neighbours of a weight row, which share their sectors.
#include "stages.cuh"

constexpr int kSide = 32;

__global__ void __launch_bounds__(kSide* kSide) coalesced_gemm(const GemmArgs gemm) {
  const auto [top, left] = gemm.corner(kSide, kSide);
  const int64_t row = top + threadIdx.y;
  const int column = left + threadIdx.x;
  if (row >= gemm.rows || column >= gemm.columns) return;

  float acc = 0;
  for (int64_t k = 0; k < gemm.k_size; ++k) {
    acc += float(gemm.x[row * gemm.k_size + k]) * float(gemm.weight[k * gemm.columns + column]);
  }
  gemm.finish(row, column, &acc);
}

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream) {
  coalesced_gemm<<<gemm.tiles(kSide, kSide), dim3(kSide, kSide), 0, stream>>>(gemm);
  return cudaGetLastError();
}
