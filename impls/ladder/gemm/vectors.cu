// Vector loads: every access to global or shared memory moves four elements, so a quarter as many are issued.
//
// The tiles are those of the rung before. A thread's 8 columns are now two runs of four neighbours, and it reads its
// rows of x four deep. The depth and the columns must be multiples of 4.
#include "stages.cuh"

constexpr int kRows = 128, kColumns = 64, kDepth = 16, kRun = 4;
constexpr int kOwn = 8, kDown = kRows / kOwn, kAcross = kColumns / kOwn, kThreads = kDown * kAcross;

struct alignas(16) Floats {
  float at[kRun];
};

__device__ Floats widen(const Run<kRun> run) {
  return {{float(run.at[0]), float(run.at[1]), float(run.at[2]), float(run.at[3])}};
}

__global__ void __launch_bounds__(kThreads) vector_gemm(const Product p) {
  constexpr int kRunsDeep = kDepth / kRun, kRunsWide = kColumns / kRun;
  __shared__ Floats x[kRows][kRunsDeep + 1];  // the padding puts a column's rows on different banks
  __shared__ Floats weight[kDepth][kRunsWide];
  const auto [top, left] = p.corner(kRows, kColumns);
  const int row = threadIdx.x / kAcross, run = threadIdx.x % kAcross;

  float sums[kOwn][kOwn] = {};
  for (int first = 0; first < p.depth; first += kDepth) {
#pragma unroll
    for (int pass = 0; pass < kRows * kRunsDeep; pass += kThreads) {
      const int i = (pass + threadIdx.x) / kRunsDeep, k = threadIdx.x % kRunsDeep;
      x[i][k] = widen(p.read_x<kRun>(top + i, first + k * kRun));
    }
#pragma unroll
    for (int pass = 0; pass < kDepth * kRunsWide; pass += kThreads) {
      const int k = (pass + threadIdx.x) / kRunsWide, j = threadIdx.x % kRunsWide;
      weight[k][j] = widen(p.read_weight<kRun>(first + k, left + j * kRun));
    }
    __syncthreads();
#pragma unroll 1
    for (int deep = 0; deep < kRunsDeep; ++deep) {
      Floats a[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) a[i] = x[row + i * kDown][deep];
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        const Floats b[] = {weight[deep * kRun + k][run], weight[deep * kRun + k][run + kAcross]};
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
#pragma unroll
          for (int j = 0; j < kOwn; ++j) sums[i][j] += a[i].at[k] * b[j / kRun].at[j % kRun];
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    p.finish<kRun>(top + row + i * kDown, left + run * kRun, sums[i]);
    p.finish<kRun>(top + row + i * kDown, left + (run + kAcross) * kRun, sums[i] + kRun);
  }
}

cudaError_t multiply(const Product& p, cudaStream_t stream) {
  if (p.depth % kRun || p.columns % kRun) return cudaErrorInvalidValue;
  vector_gemm<<<p.tiles(kRows, kColumns), kThreads, 0, stream>>>(p);
  return cudaGetLastError();
}
