// The attention stage on mma.sync. Any tunable replaces the rule with one tile.
#include "attention.cuh"
#include "attention_operands.cuh"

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

using namespace gpt2;
using namespace gpt2::portable;

template <bool kBounded>
static cudaError_t run(const Attention<Operand, Storage>& problem, cudaStream_t stream, const Bounds& bounds) {
#ifdef TUNED
  return problem.head_dim > 64 ? sm80::attend_with<128, BLOCK_M, BLOCK_N, WARPS, kBounded>(problem, stream, bounds)
                               : sm80::attend_with<64, BLOCK_M, BLOCK_N, WARPS, kBounded>(problem, stream, bounds);
#else
  return kBounded ? sm80::attend_within(problem, stream, bounds) : sm80::attend(problem, stream);
#endif
}

extern "C" int attention_takes_bounds() { return 1; }

#if GPT2_DTYPE != GPT2_MATMUL
extern "C" size_t attention_workspace_bytes(const AttentionArgs* args) {
  return sm80::operand_bytes<Operand>(attention_of(*args), bounds_of(*args));
}
#endif

extern "C" int attention(const AttentionArgs* args) {
  const Bounds bounds = bounds_of(*args);
  Attention<Operand, Storage> problem;
  GPT2_TRY(sm80::with_operands(attention_of(*args), bounds, args->call, problem));
  return (bounds ? run<true> : run<false>)(problem, args->call.stream, bounds);
}
