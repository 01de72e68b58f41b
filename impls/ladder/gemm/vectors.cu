// Vector loads: every access to global or shared memory moves four elements, so a quarter as many are issued.
//
// The tiles are those of the rung before. A thread's 8 columns are now two vectors of four neighbours, and it reads its
// rows of x four elements of K at a time. K and N must be multiples of 4.
#include "stages.cuh"

constexpr int kRows = 128, kColumns = 64, kBlockK = 16, kVec = 4;
constexpr int kOwn = 8;
constexpr int kDown = kRows / kOwn;
constexpr int kAcross = kColumns / kOwn;
constexpr int kThreads = kDown * kAcross;

struct alignas(16) Floats {
  float at[kVec];
};

__device__ Floats widen(const Vec<kVec> vec) {
  return {{float(vec.at[0]), float(vec.at[1]), float(vec.at[2]), float(vec.at[3])}};
}

__global__ void __launch_bounds__(kThreads) vector_gemm(const GemmArgs gemm) {
  constexpr int kVecsK = kBlockK / kVec;
  constexpr int kVecsN = kColumns / kVec;
  __shared__ Floats x[kRows][kVecsK + 1];  // the padding puts a column's rows on different banks
  __shared__ Floats weight[kBlockK][kVecsN];
  const auto [top, left] = gemm.corner(kRows, kColumns);
  const int row = threadIdx.x / kAcross;
  const int vec = threadIdx.x % kAcross;

  float acc[kOwn][kOwn] = {};
  for (int first = 0; first < gemm.k_size; first += kBlockK) {
#pragma unroll
    for (int pass = 0; pass < kRows * kVecsK; pass += kThreads) {
      const int i = (pass + threadIdx.x) / kVecsK;
      const int k = threadIdx.x % kVecsK;
      x[i][k] = widen(gemm.read_x<kVec>(top + i, first + k * kVec));
    }
#pragma unroll
    for (int pass = 0; pass < kBlockK * kVecsN; pass += kThreads) {
      const int k = (pass + threadIdx.x) / kVecsN;
      const int j = threadIdx.x % kVecsN;
      weight[k][j] = widen(gemm.read_weight<kVec>(first + k, left + j * kVec));
    }
    __syncthreads();
#pragma unroll 1
    for (int k_vec = 0; k_vec < kVecsK; ++k_vec) {
      Floats a[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) a[i] = x[row + i * kDown][k_vec];
#pragma unroll
      for (int k = 0; k < kVec; ++k) {
        const Floats b[] = {weight[k_vec * kVec + k][vec], weight[k_vec * kVec + k][vec + kAcross]};
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
#pragma unroll
          for (int j = 0; j < kOwn; ++j) acc[i][j] += a[i].at[k] * b[j / kVec].at[j % kVec];
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    gemm.finish<kVec>(top + row + i * kDown, left + vec * kVec, acc[i]);
    gemm.finish<kVec>(top + row + i * kDown, left + (vec + kAcross) * kVec, acc[i] + kVec);
  }
}

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream) {
  if (gemm.k_size % kVec || gemm.columns % kVec) return cudaErrorInvalidValue;
  vector_gemm<<<gemm.tiles(kRows, kColumns), kThreads, 0, stream>>>(gemm);
  return cudaGetLastError();
}
