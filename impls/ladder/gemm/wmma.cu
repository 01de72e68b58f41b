// Tensor cores through WMMA: a warp multiplies 16 × 16 fragments, where a thread multiplied single numbers.
//
// A CTA of 2 × 4 warps owns 128 × 128 outputs and walks the depth 32 at a time, so a warp has 4 × 2 fragments of sums.
// The tiles in shared memory are plain row-major, which puts a fragment's rows on the same banks. WMMA does not say
// which lane holds which sum, so the sums leave through shared memory. The depth and the columns must be multiples
// of 8.
#include <mma.h>

#include "stages.cuh"

static_assert(sizeof(Storage) == 2, "This kernel runs in dtype=bf16 or dtype=fp16.");

namespace wmma = nvcuda::wmma;

constexpr int kRows = 128, kColumns = 128, kDepth = 32, kSide = 16, kRun = 8;
constexpr int kWarp = 32, kWarpsDown = 2, kWarpsAcross = 4, kThreads = kWarpsDown * kWarpsAcross * kWarp;
constexpr int kDown = kRows / kWarpsDown / kSide, kAcross = kColumns / kWarpsAcross / kSide;  // a warp's fragments

__global__ void __launch_bounds__(kThreads) wmma_gemm(const Product p) {
  __shared__ __align__(32) Storage x[kRows][kDepth];
  __shared__ __align__(32) Storage weight[kDepth][kColumns];
  __shared__ __align__(32) float staging[kThreads / kWarp][kSide * kSide];
  const auto [top, left] = p.corner(kRows, kColumns);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int row = warp / kWarpsAcross * kDown * kSide, column = warp % kWarpsAcross * kAcross * kSide;

  wmma::fragment<wmma::accumulator, kSide, kSide, kSide, float> sums[kDown][kAcross];
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) wmma::fill_fragment(sums[i / kAcross][i % kAcross], 0.0f);

  for (int first = 0; first < p.depth; first += kDepth) {
#pragma unroll
    for (int pass = 0; pass < kRows * kDepth; pass += kThreads * kRun) {
      const int i = (pass + threadIdx.x * kRun) / kDepth, k = threadIdx.x * kRun % kDepth;
      p.read_x<kRun>(top + i, first + k).store(&x[i][k]);
    }
#pragma unroll
    for (int pass = 0; pass < kDepth * kColumns; pass += kThreads * kRun) {
      const int k = (pass + threadIdx.x * kRun) / kColumns, j = threadIdx.x * kRun % kColumns;
      p.read_weight<kRun>(first + k, left + j).store(&weight[k][j]);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kDepth; k += kSide) {
      wmma::fragment<wmma::matrix_a, kSide, kSide, kSide, Storage, wmma::row_major> a[kDown];
      wmma::fragment<wmma::matrix_b, kSide, kSide, kSide, Storage, wmma::row_major> b;
#pragma unroll
      for (int i = 0; i < kDown; ++i) wmma::load_matrix_sync(a[i], &x[row + i * kSide][k], kDepth);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        wmma::load_matrix_sync(b, &weight[k][column + j * kSide], kColumns);
#pragma unroll
        for (int i = 0; i < kDown; ++i) wmma::mma_sync(sums[i][j], a[i], b, sums[i][j]);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {  // a lane finishes half a row of each fragment
      wmma::store_matrix_sync(staging[warp], sums[i][j], kSide, wmma::mem_row_major);
      __syncwarp();
      p.finish<kRun>(top + row + i * kSide + lane / 2, left + column + j * kSide + lane % 2 * kRun,
                     &staging[warp][lane * kRun]);
      __syncwarp();
    }
  }
}

cudaError_t multiply(const Product& p, cudaStream_t stream) {
  if (p.depth % kRun || p.columns % kRun) return cudaErrorInvalidValue;
  wmma_gemm<<<p.tiles(kRows, kColumns), kThreads, 0, stream>>>(p);
  return cudaGetLastError();
}
