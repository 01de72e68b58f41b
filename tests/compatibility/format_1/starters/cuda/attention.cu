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

constexpr int kPerLane = 4;  // features that a lane holds, for head sizes up to 128

// One warp takes one query through the keys, with a running softmax.
__global__ void attention_kernel(AttentionArgs a) {
  const int64_t index = int64_t(blockIdx.x) * WARPS + threadIdx.y;
  if (index >= a.batch * a.seq * a.heads) return;
  const int64_t head = index % a.heads, query = index / a.heads % a.seq, row = index / a.heads / a.seq;
  const auto read = [&](const HeadsView& view, int64_t token, int i) {
    const int feature = 32 * i + threadIdx.x;
    const Storage* data = view.data + row * view.batch_stride + token * view.seq_stride + head * view.head_stride;
    return feature < a.head_dim ? float(data[feature]) : 0.0f;
  };
  float q[kPerLane], total[kPerLane] = {};
  float peak = -INFINITY, mass = 0;  // the largest score so far, and the sum of exp(score - peak)
  for (int i = 0; i < kPerLane; ++i) q[i] = read(a.q, query, i);
  for (int64_t key = 0; key < (a.causal ? query + 1 : a.seq); ++key) {
    float product = 0;
    for (int i = 0; i < kPerLane; ++i) product += q[i] * read(a.k, key, i);
    const float score = a.scale * warp_sum(product), new_peak = fmaxf(peak, score);
    const float share = expf(score - new_peak), decay = expf(peak - new_peak);
    for (int i = 0; i < kPerLane; ++i) total[i] = total[i] * decay + share * read(a.v, key, i);
    mass = mass * decay + share;
    peak = new_peak;
  }
  for (int i = 0; i < kPerLane; ++i) {
    const int feature = 32 * i + threadIdx.x;
    if (feature < a.head_dim) a.out[index * a.head_dim + feature] = Storage(total[i] / mass);
  }
}

extern "C" int attention(const AttentionArgs* a) {
  if (a->head_dim > 32 * kPerLane) return cudaErrorNotSupported;
  attention_kernel<<<tiles(a->batch * a->seq * a->heads, WARPS), dim3(32, WARPS), 0, a->call.stream>>>(*a);
  return cudaGetLastError();
}
