// The attention stage in exact fp32. Any tunable replaces the rule with one tile.
#include "attention.cuh"

#if defined(BLOCK_M) || defined(BLOCK_N)
#define TUNED
#endif
#ifndef BLOCK_M
#define BLOCK_M 64
#endif
#ifndef BLOCK_N
#define BLOCK_N 32
#endif

using namespace gpt2;
using namespace gpt2::portable;

template <bool kVarlen>
static cudaError_t run(const AttentionParams<float, float>& params, cudaStream_t stream,
                       const AttentionMetadata& metadata) {
#ifdef TUNED
  return params.head_dim > 64 ? simt::attend_with<128, BLOCK_M, BLOCK_N, kVarlen>(params, stream, metadata)
                              : simt::attend_with<64, BLOCK_M, BLOCK_N, kVarlen>(params, stream, metadata);
#else
  return simt::attend<kVarlen>(params, stream, metadata);
#endif
}

extern "C" int attention_takes_bounds() { return 1; }

extern "C" int attention(const AttentionArgs* args) {
  const AttentionMetadata metadata = metadata_of(*args);
  const auto params = attention_params_of(*args);
  return (metadata ? run<true> : run<false>)(params, args->call.stream, metadata);
}
