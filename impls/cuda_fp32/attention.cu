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

extern "C" int attention(const AttentionArgs* args) {
  using namespace gpt2::portable;
  const auto problem = attention_of(*args);
#ifdef TUNED
  return problem.head_dim > 64 ? fp32::attend_with<128, BLOCK_M, BLOCK_N>(problem, args->call.stream)
                               : fp32::attend_with<64, BLOCK_M, BLOCK_N>(problem, args->call.stream);
#else
  return fp32::attend(problem, args->call.stream);
#endif
}
