// LayerNorm as it is defined, with a thread for each row: one pass for the mean, one for the variance, one to write.
//
// The lanes of a warp read a whole row apart, and 1024 rows make only 32 warps for the whole card.
#include <gpt2block.h>

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) thread_layernorm(const LayernormArgs a) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row >= a.rows) return;
  const Storage* x = a.x + row * a.width;
  Storage* out = a.out + row * a.width;

  double sum = 0, squares = 0;  // in fp32, one sum over a whole row would lose its last digits
  for (int i = 0; i < a.width; ++i) sum += float(x[i]);
  const float mean = sum / a.width;
  for (int i = 0; i < a.width; ++i) squares += (float(x[i]) - mean) * (float(x[i]) - mean);
  const float rstd = rsqrtf(float(squares / a.width) + a.eps);
  for (int i = 0; i < a.width; ++i) {
    out[i] = Storage((float(x[i]) - mean) * rstd * float(a.weight[i]) + float(a.bias[i]));
  }
}

extern "C" int layernorm(const LayernormArgs* args) {
  thread_layernorm<<<(args->rows + kThreads - 1) / kThreads, kThreads, 0, args->call.stream>>>(*args);
  return cudaGetLastError();
}
