// Launch on call.stream, never synchronise or allocate, and modify no input. Matrices are row-major, and weights are
// (in, out). `Storage` is the type that dtype= selects. A macro under #ifndef is a tunable: params.STAGE.NAME=...
// Flags and include paths go on the next line, as in: -I../include --maxrregcount=128
// nvcc:
#include "gpt2block.h"

static unsigned tiles(int64_t count, int size) { return (count + size - 1) / size; }

#ifndef TILE
#define TILE 16
#endif

// One thread computes one output. A CTA passes square tiles of x and the weight through shared memory.
__global__ void linear_kernel(LinearArgs a, bool gelu) {
  __shared__ float x[TILE][TILE], weight[TILE][TILE];
  const int down = threadIdx.y, across = threadIdx.x;
  const int64_t row = int64_t(blockIdx.x) * TILE + down, column = blockIdx.y * TILE + across;
  const int64_t K = a.in_features, N = a.out_features;
  float total = 0;
  for (int64_t first = 0; first < K; first += TILE) {
    x[down][across] = row < a.rows && first + across < K ? float(a.x[row * K + first + across]) : 0;
    weight[down][across] = first + down < K && column < N ? float(a.weight[(first + down) * N + column]) : 0;
    __syncthreads();
    for (int k = 0; k < TILE; ++k) total += x[down][k] * weight[k][across];
    __syncthreads();
  }
  if (row >= a.rows || column >= N) return;
  total += float(a.bias[column]);
  if (gelu) total *= 0.5f * (1 + tanhf(0.7978845608f * (total + 0.044715f * total * total * total)));
  if (a.residual) total += float(a.residual[row * N + column]);
  a.out[row * N + column] = Storage(total);
}

static int linear(const LinearArgs& a, bool gelu) {
  const dim3 grid(tiles(a.rows, TILE), tiles(a.out_features, TILE));
  linear_kernel<<<grid, dim3(TILE, TILE), 0, a.call.stream>>>(a, gelu);
  return cudaGetLastError();
}

extern "C" int qkv(const LinearArgs* a) { return linear(*a, false); }
