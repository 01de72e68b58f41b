// Rounds fp32 queries, keys and values into the workspace, since `cp.async` cannot convert on the way. They lie there
// one behind the other, each a dense (batch, tokens, heads, head_dim).
#pragma once

#include "../common/portable/attention.cuh"

namespace gpt2::sm80 {

constexpr int kRoundingThreads = 256, kRoundingRun = 8;

template <class T>
__host__ __device__ int64_t elements_in(const Attention<T, T>& p, int tokens) {
  return int64_t(p.batch) * tokens * p.heads * p.head_dim;
}

template <class To>
size_t operand_bytes(const Attention<float, float>& p, const Bounds& bounds) {
  return elements_in(p, p.seq + 2 * std::max(p.seq, bounds.keys)) * sizeof(To);
}

// blockIdx.y picks q, k or v.
template <class To>
__global__ void __launch_bounds__(kRoundingThreads) round_heads(const Attention<float, float> p, int keys, To* to) {
  const int which = blockIdx.y, tokens = which ? keys : p.seq;
  const int64_t at = (int64_t(blockIdx.x) * kRoundingThreads + threadIdx.x) * kRoundingRun;
  ptx::await_inputs();
  ptx::release_dependents();
  if (at >= elements_in(p, tokens)) return;
  const Heads<float> from = which == 0 ? p.q : which == 1 ? p.k : p.v;
  const int64_t head = at / p.head_dim, token = head / p.heads;  // both counted through the whole batch
  const float* row = from.data + token / tokens * from.batch_stride + token % tokens * from.seq_stride;
  float run[kRoundingRun];
  load(row + head % p.heads * from.head_stride + at % p.head_dim, run);
  store(to + elements_in(p, which ? p.seq + (which - 1) * keys : 0) + at, run);
}

// Sets `result` to the same problem in the operand type, which takes a launch unless that is the storage type.
template <class From, class To>
cudaError_t with_operands(const Attention<From, From>& p, const Bounds& bounds, const Call& call,
                          Attention<To, From>& result) {
  if constexpr (std::is_same_v<From, To>) {
    result = p;
    return cudaSuccess;
  } else {
    if (p.head_dim % kRoundingRun) return cudaErrorInvalidValue;
    To* const to = static_cast<To*>(call.workspace);
    const int keys = std::max(p.seq, bounds.keys);
    const auto dense = [&](int tokens_before, int tokens) {
      const int64_t width = p.heads * p.head_dim;
      return Heads<To>{to + elements_in(p, tokens_before), tokens * width, width, p.head_dim};
    };
    const Heads<To> q = dense(0, p.seq), k = dense(p.seq, keys), v = dense(p.seq + keys, keys);
    result = {q, k, v, p.out, p.batch, p.seq, p.heads, p.head_dim, p.causal, p.scale};
    const dim3 grid(ceil_div(elements_in(p, keys), kRoundingThreads * kRoundingRun), 3);
    return grid.x ? launch<round_heads<To>>({grid, kRoundingThreads, call.stream}, p, keys, to) : cudaSuccess;
  }
}

}  // namespace gpt2::sm80
