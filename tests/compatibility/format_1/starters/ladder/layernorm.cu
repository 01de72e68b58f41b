// A warp for each row: its lanes read neighbouring elements, and add up their sums with shuffles.
//
// That coalesces the loads and gives the card 32 times the threads. The row is still read three times, an element a
// lane at a time.
#include <gpt2block.h>

// ==== ladder/warp.cuh ====
// Reductions over the 32 lanes of a warp, in five exchanges. Every lane gets the result.

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline float warp_sum(float value) {
  for (int distance = kWarp / 2; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ inline float warp_max(float value) {
  for (int distance = kWarp / 2; distance; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
// ==== end of warp.cuh ====

constexpr int kRows = 4;  // of a CTA

__global__ void __launch_bounds__(kRows* kWarp) warp_layernorm(const LayernormArgs a) {
  const int64_t row = int64_t(blockIdx.x) * kRows + threadIdx.y;
  if (row >= a.rows) return;
  const Storage* x = a.x + row * a.width;
  Storage* out = a.out + row * a.width;

  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < a.width; i += kWarp) sum += float(x[i]);
  const float mean = warp_sum(sum) / a.width;
  for (int i = threadIdx.x; i < a.width; i += kWarp) squares += (float(x[i]) - mean) * (float(x[i]) - mean);
  const float rstd = rsqrtf(warp_sum(squares) / a.width + a.eps);
  for (int i = threadIdx.x; i < a.width; i += kWarp) {
    out[i] = Storage((float(x[i]) - mean) * rstd * float(a.weight[i]) + float(a.bias[i]));
  }
}

extern "C" int layernorm(const LayernormArgs* args) {
  warp_layernorm<<<(args->rows + kRows - 1) / kRows, dim3(kWarp, kRows), 0, args->call.stream>>>(*args);
  return cudaGetLastError();
}
