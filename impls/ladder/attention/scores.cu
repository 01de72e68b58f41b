// Attention as it is defined, in three kernels: S = Q · Kᵀ, P = softmax(mask(S)), and P · V.
//
// The seq × seq scores of every head lie in the workspace, in fp32. Both GEMMs use 32 × 32 tiles in shared memory, and
// both cover the whole square: only the softmax knows the mask.
#include "queries.cuh"

// The scores of this warp's query.
__device__ float* scores_of(const AttentionArgs& a, const Queries& own) {
  return static_cast<float*>(a.call.workspace) + ((own.batch * a.heads + own.head) * a.seq + own.query) * a.seq;
}

__global__ void __launch_bounds__(kSide* kWarp) score_keys(const AttentionArgs a) {
  __shared__ float q[kSide][kHeadDim];
  __shared__ float k[kSide][kHeadDim + 1];  // the padding puts the lanes' keys on different banks
  const Queries own(a);
  own.copy(q, a.q, own.top);
  for (int first = 0; first < own.seq; first += kSide) {
    own.copy(k, a.k, first);
    __syncthreads();
    float score = 0;
    for (int d = 0; d < kHeadDim; ++d) score += q[threadIdx.y][d] * k[threadIdx.x][d];
    const int key = first + threadIdx.x;
    if (own.query < own.seq && key < own.seq) scores_of(a, own)[key] = score * a.scale;
    __syncthreads();
  }
}

// Three passes over a row. Subtracting its maximum changes no probability, and keeps the exponentials finite.
__global__ void __launch_bounds__(kSide* kWarp) masked_softmax(const AttentionArgs a) {
  const Queries own(a);
  if (own.query >= own.seq) return;
  float* row = scores_of(a, own);
  float row_max = -INFINITY, row_sum = 0;
  for (int key = threadIdx.x; key <= own.last_key; key += kWarp) row_max = fmaxf(row_max, row[key]);
  row_max = warp_max(row_max);
  for (int key = threadIdx.x; key <= own.last_key; key += kWarp) row_sum += expf(row[key] - row_max);
  row_sum = warp_sum(row_sum);
  for (int key = threadIdx.x; key < own.seq; key += kWarp) {
    row[key] = key <= own.last_key ? expf(row[key] - row_max) / row_sum : 0.0f;
  }
}

__global__ void __launch_bounds__(kSide* kWarp) weigh_values(const AttentionArgs a) {
  __shared__ float p_tile[kSide][kSide];
  __shared__ float v[kSide][kHeadDim];
  const Queries own(a);
  float out[kLaneColumns] = {};
  for (int first = 0; first < own.seq; first += kSide) {
    const int key = first + threadIdx.x;
    p_tile[threadIdx.y][threadIdx.x] = own.query < own.seq && key < own.seq ? scores_of(a, own)[key] : 0.0f;
    own.copy(v, a.v, first);
    __syncthreads();
    for (int j = 0; j < kSide; ++j) {
      for (int i = 0; i < kLaneColumns; ++i) out[i] += p_tile[threadIdx.y][j] * v[j][i * kWarp + threadIdx.x];
    }
    __syncthreads();
  }
  own.write(a, out);
}

extern "C" size_t attention_workspace_bytes(const AttentionArgs* args) {
  return args->batch * args->heads * args->seq * args->seq * sizeof(float);
}

extern "C" int attention(const AttentionArgs* args) {
  if (args->head_dim != kHeadDim) return cudaErrorInvalidValue;
  const dim3 grid(query_tiles(*args)), threads(kWarp, kSide);
  score_keys<<<grid, threads, 0, args->call.stream>>>(*args);
  masked_softmax<<<grid, threads, 0, args->call.stream>>>(*args);
  weigh_values<<<grid, threads, 0, args->call.stream>>>(*args);
  return cudaGetLastError();
}
