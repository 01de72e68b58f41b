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

template <bool kBounded>
static cudaError_t run(const Attention<float, float>& problem, cudaStream_t stream, const Bounds& bounds) {
#ifdef TUNED
  return problem.head_dim > 64 ? simt::attend_with<128, BLOCK_M, BLOCK_N, kBounded>(problem, stream, bounds)
                               : simt::attend_with<64, BLOCK_M, BLOCK_N, kBounded>(problem, stream, bounds);
#else
  return simt::attend<kBounded>(problem, stream, bounds);
#endif
}

extern "C" int attention_takes_bounds() { return 1; }

extern "C" int attention(const AttentionArgs* args) {
  const Bounds bounds = bounds_of(*args);
  const auto problem = attention_of(*args);
  return (bounds ? run<true> : run<false>)(problem, args->call.stream, bounds);
}
