// Rounds fp32 queries, keys and values into the workspace, since `cp.async` cannot convert on the way. They lie there
// one behind the other, each a dense (batch, tokens, heads, head_dim), in which keys and values fill their first heads.
#pragma once

#include "../common/portable/attention.cuh"

namespace gpt2::sm80 {

constexpr int kRoundingThreads = 256, kRoundingVec = 8;

template <class T>
__host__ __device__ int64_t elements_in(const AttentionParams<T, T>& params, int tokens) {
  return int64_t(params.batch) * tokens * params.heads * params.head_dim;
}

template <class To>
size_t operand_bytes(const AttentionParams<float, float>& params, const AttentionMetadata& metadata) {
  return elements_in(params, params.seq + 2 * std::max(params.seq, metadata.keys)) * sizeof(To);
}

// blockIdx.y picks q, k or v.
template <class To>
__global__ void __launch_bounds__(kRoundingThreads)
    round_heads(const AttentionParams<float, float> params, int keys, To* to) {
  const int which = blockIdx.y;
  const int tokens = which ? keys : params.seq;
  const int64_t at = (int64_t(blockIdx.x) * kRoundingThreads + threadIdx.x) * kRoundingVec;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (at >= elements_in(params, tokens)) return;
  const HeadsTensor<float> from = which == 0 ? params.q : which == 1 ? params.k : params.v;
  const int64_t head = at / params.head_dim;  // this and `token` count through the whole batch
  const int64_t token = head / params.heads;
  if (which && kKvGroup > 1 && head % params.heads >= kv_head_of(params.heads)) return;
  const float* row = from.data + token / tokens * from.batch_stride + token % tokens * from.seq_stride;
  float vec[kRoundingVec];
  load(row + head % params.heads * from.head_stride + at % params.head_dim, vec);
  store(to + elements_in(params, which ? params.seq + (which - 1) * keys : 0) + at, vec);
}

// Sets `result` to the same problem in the operand type, which takes a launch unless that is the storage type.
template <class From, class To>
cudaError_t with_operands(const AttentionParams<From, From>& params, const AttentionMetadata& metadata,
                          const Call& call, AttentionParams<To, From>& result) {
  if constexpr (std::is_same_v<From, To>) {
    result = params;
    return cudaSuccess;
  } else {
    if (params.head_dim % kRoundingVec) return cudaErrorInvalidValue;
    To* const to = static_cast<To*>(call.workspace);
    const int keys = std::max(params.seq, metadata.keys);
    const auto dense = [&](int tokens_before, int tokens) {
      const int64_t width = params.heads * params.head_dim;
      return HeadsTensor<To>{to + elements_in(params, tokens_before), tokens * width, width, params.head_dim};
    };
    const HeadsTensor<To> q = dense(0, params.seq);
    const HeadsTensor<To> k = dense(params.seq, keys);
    const HeadsTensor<To> v = dense(params.seq + keys, keys);
    result = {q,           k, v, params.out, params.batch, params.seq, params.heads, params.head_dim, params.causal,
              params.scale};
    const dim3 grid(ceil_div(elements_in(params, keys), kRoundingThreads * kRoundingVec), 3);
    return grid.x ? launch<round_heads<To>>({grid, kRoundingThreads, call.stream}, params, keys, to) : cudaSuccess;
  }
}

}  // namespace gpt2::sm80
