// Online softmax: the three kernels become one, and the scores never reach global memory.
//
// A warp takes its query's keys 32 at a time, a lane each, and computes p = exp(score - row_max) with the largest score
// so far. When a larger one turns up, it rescales what it has accumulated to match, and it divides by the sum of p at
// the end. Tiles of keys that the mask hides from the whole CTA are skipped.
#include "queries.cuh"

__global__ void __launch_bounds__(kSide* kWarp) online_attention(const AttentionArgs a) {
  __shared__ float q[kSide][kHeadDim];
  __shared__ float k[kSide][kHeadDim + 1];  // the padding puts the lanes' keys on different banks
  __shared__ float p_tile[kSide][kSide];
  __shared__ float v[kSide][kHeadDim];
  const Queries own(a);
  own.copy(q, a.q, own.top);

  float row_max = -INFINITY;  // finite after the first tile, since every query sees key 0
  float row_sum = 0;          // of p, over this lane's keys
  float out[kLaneColumns] = {};
  const int keys = a.causal ? own.top + kSide : own.seq;
  for (int first = 0; first < keys; first += kSide) {
    own.copy(k, a.k, first);
    own.copy(v, a.v, first);
    __syncthreads();
    float score = 0;
    for (int d = 0; d < kHeadDim; ++d) score += q[threadIdx.y][d] * k[threadIdx.x][d];
    score = first + int(threadIdx.x) <= own.last_key ? score * a.scale : -INFINITY;

    const float new_max = fmaxf(row_max, warp_max(score));
    const float correction = expf(row_max - new_max);
    const float p = expf(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + p;
    for (int i = 0; i < kLaneColumns; ++i) out[i] *= correction;

    p_tile[threadIdx.y][threadIdx.x] = p;
    __syncwarp();
    for (int j = 0; j < kSide; ++j) {
      for (int i = 0; i < kLaneColumns; ++i) out[i] += p_tile[threadIdx.y][j] * v[j][i * kWarp + threadIdx.x];
    }
    __syncthreads();
  }
  row_sum = warp_sum(row_sum);
  for (int i = 0; i < kLaneColumns; ++i) out[i] /= row_sum;
  own.write(a, out);
}

extern "C" int attention(const AttentionArgs* args) {
  if (args->head_dim != kHeadDim) return cudaErrorInvalidValue;
  online_attention<<<query_tiles(*args), dim3(kWarp, kSide), 0, args->call.stream>>>(*args);
  return cudaGetLastError();
}
