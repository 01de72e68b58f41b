// Tensor cores through WMMA: a warp multiplies 16 × 16 fragments, where a thread multiplied single numbers.
//
// A CTA of 2 × 4 warps owns 128 × 128 outputs and takes K in blocks of 32, so a warp has 4 × 2 accumulator fragments.
// The tiles in shared memory are plain row-major, which puts a fragment's rows on the same banks. WMMA does not say
// which lane holds which accumulator, so the results leave through shared memory. K and N must be multiples of 8.
#include <mma.h>

#include "stages.cuh"

static_assert(sizeof(Storage) == 2, "This kernel runs in dtype=bf16 or dtype=fp16.");

namespace wmma = nvcuda::wmma;

constexpr int kRows = 128, kColumns = 128, kBlockK = 32, kSide = 16, kVec = 8;
constexpr int kWarp = 32;
constexpr int kWarpsDown = 2;
constexpr int kWarpsAcross = 4;
constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarp;
constexpr int kDown = kRows / kWarpsDown / kSide;  // a warp has kDown × kAcross fragments
constexpr int kAcross = kColumns / kWarpsAcross / kSide;

__global__ void __launch_bounds__(kThreads) wmma_gemm(const GemmArgs gemm) {
  __shared__ __align__(32) Storage x[kRows][kBlockK];
  __shared__ __align__(32) Storage weight[kBlockK][kColumns];
  __shared__ __align__(32) float staging[kThreads / kWarp][kSide * kSide];
  const auto [top, left] = gemm.corner(kRows, kColumns);
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int row = warp / kWarpsAcross * kDown * kSide;
  const int column = warp % kWarpsAcross * kAcross * kSide;

  wmma::fragment<wmma::accumulator, kSide, kSide, kSide, float> acc[kDown][kAcross];
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) wmma::fill_fragment(acc[i / kAcross][i % kAcross], 0.0f);

  for (int first = 0; first < gemm.k_size; first += kBlockK) {
#pragma unroll
    for (int pass = 0; pass < kRows * kBlockK; pass += kThreads * kVec) {
      const int i = (pass + threadIdx.x * kVec) / kBlockK;
      const int k = threadIdx.x * kVec % kBlockK;
      gemm.read_x<kVec>(top + i, first + k).store(&x[i][k]);
    }
#pragma unroll
    for (int pass = 0; pass < kBlockK * kColumns; pass += kThreads * kVec) {
      const int k = (pass + threadIdx.x * kVec) / kColumns;
      const int j = threadIdx.x * kVec % kColumns;
      gemm.read_weight<kVec>(first + k, left + j).store(&weight[k][j]);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kBlockK; k += kSide) {
      wmma::fragment<wmma::matrix_a, kSide, kSide, kSide, Storage, wmma::row_major> a[kDown];
      wmma::fragment<wmma::matrix_b, kSide, kSide, kSide, Storage, wmma::row_major> b;
#pragma unroll
      for (int i = 0; i < kDown; ++i) wmma::load_matrix_sync(a[i], &x[row + i * kSide][k], kBlockK);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        wmma::load_matrix_sync(b, &weight[k][column + j * kSide], kColumns);
#pragma unroll
        for (int i = 0; i < kDown; ++i) wmma::mma_sync(acc[i][j], a[i], b, acc[i][j]);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {  // a lane finishes half a row of each fragment
      wmma::store_matrix_sync(staging[warp], acc[i][j], kSide, wmma::mem_row_major);
      __syncwarp();
      gemm.finish<kVec>(top + row + i * kSide + lane / 2, left + column + j * kSide + lane % 2 * kVec,
                        &staging[warp][lane * kVec]);
      __syncwarp();
    }
  }
}

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream) {
  if (gemm.k_size % kVec || gemm.columns % kVec) return cudaErrorInvalidValue;
  wmma_gemm<<<gemm.tiles(kRows, kColumns), kThreads, 0, stream>>>(gemm);
  return cudaGetLastError();
}
