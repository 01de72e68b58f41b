// The attention stage on mma.sync. Any tunable replaces the rule with one tile.
#include "attention.cuh"

#if defined(BLOCK_M) || defined(BLOCK_N) || defined(WARPS)
#define TUNED
#endif
#ifndef BLOCK_M
#define BLOCK_M 64
#endif
#ifndef BLOCK_N
#define BLOCK_N 64
#endif
#ifndef WARPS
#define WARPS 4
#endif

extern "C" int attention(const AttentionArgs* args) {
  using namespace gpt2::portable;
  const auto problem = attention_of(*args);
#ifdef TUNED
  return problem.head_dim > 64 ? mma::attend_with<128, BLOCK_M, BLOCK_N, WARPS>(problem, args->call.stream)
                               : mma::attend_with<64, BLOCK_M, BLOCK_N, WARPS>(problem, args->call.stream);
#else
  return mma::attend(problem, args->call.stream);
#endif
}
