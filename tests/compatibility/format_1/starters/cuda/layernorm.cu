// Launch on call.stream, never synchronise or allocate, and modify no input. Matrices are row-major, and weights are
// (in, out). `Storage` is the type that dtype= selects. A macro under #ifndef is a tunable: params.STAGE.NAME=...
// Flags and include paths go on the next line, as in: -I../include --maxrregcount=128
// nvcc:
#include "gpt2block.h"

static unsigned tiles(int64_t count, int size) { return (count + size - 1) / size; }

#ifndef WARPS
#define WARPS 4
#endif

__device__ float warp_sum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  return value;
}

// One warp normalises one row, in fp32.
__global__ void layernorm_kernel(LayernormArgs a) {
  const int64_t row = int64_t(blockIdx.x) * WARPS + threadIdx.y;
  if (row >= a.rows) return;
  const Storage* x = a.x + row * a.width;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < a.width; i += 32) sum += float(x[i]);
  const float mean = warp_sum(sum) / a.width;
  for (int i = threadIdx.x; i < a.width; i += 32) squares += (float(x[i]) - mean) * (float(x[i]) - mean);
  const float inverse = rsqrtf(warp_sum(squares) / a.width + a.eps);
  for (int i = threadIdx.x; i < a.width; i += 32) {
    a.out[row * a.width + i] = Storage((float(x[i]) - mean) * inverse * float(a.weight[i]) + float(a.bias[i]));
  }
}

extern "C" int layernorm(const LayernormArgs* a) {
  layernorm_kernel<<<tiles(a->rows, WARPS), dim3(32, WARPS), 0, a->call.stream>>>(*a);
  return cudaGetLastError();
}
