// Online softmax: the three kernels become one, and the scores never reach global memory.
//
// A warp takes its query's keys 32 at a time, a lane each. It weighs them relative to the largest score so far. When a
// larger one turns up, it shrinks what it has summed to match, and it divides by the sum of the weights at the end.
// Tiles of keys that the mask hides from the whole CTA are skipped.
#include "queries.cuh"

__global__ void __launch_bounds__(kSide* kWarp) online_attention(const AttentionArgs a) {
  __shared__ float q[kSide][kHead], k[kSide][kHead + 1];  // the padding puts the lanes' keys on different banks
  __shared__ float weights[kSide][kSide], v[kSide][kHead];
  const Queries own(a);
  own.copy(q, a.q, own.top);

  float top = -INFINITY;  // finite after the first tile, since every query sees key 0
  float sum = 0;          // of this lane's weights
  float out[kLaneColumns] = {};
  const int keys = a.causal ? own.top + kSide : own.seq;
  for (int first = 0; first < keys; first += kSide) {
    own.copy(k, a.k, first);
    own.copy(v, a.v, first);
    __syncthreads();
    float score = 0;
    for (int d = 0; d < kHead; ++d) score += q[threadIdx.y][d] * k[threadIdx.x][d];
    score = first + int(threadIdx.x) <= own.last_key ? score * a.scale : -INFINITY;

    const float new_top = fmaxf(top, warp_max(score));
    const float shrink = expf(top - new_top), weight = expf(score - new_top);
    top = new_top, sum = sum * shrink + weight;
    for (int i = 0; i < kLaneColumns; ++i) out[i] *= shrink;

    weights[threadIdx.y][threadIdx.x] = weight;
    __syncwarp();
    for (int j = 0; j < kSide; ++j) {
      for (int i = 0; i < kLaneColumns; ++i) out[i] += weights[threadIdx.y][j] * v[j][i * kWarp + threadIdx.x];
    }
    __syncthreads();
  }
  sum = warp_sum(sum);
  for (int i = 0; i < kLaneColumns; ++i) out[i] /= sum;
  own.write(a, out);
}

extern "C" int attention(const AttentionArgs* args) {
  if (args->head_dim != kHead) return cudaErrorInvalidValue;
  online_attention<<<query_tiles(*args), dim3(kWarp, kSide), 0, args->call.stream>>>(*args);
  return cudaGetLastError();
}
