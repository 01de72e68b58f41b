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

template <bool kVarlen>
static cudaError_t run(const AttentionParams<Operand, Storage>& params, cudaStream_t stream,
                       const AttentionMetadata& metadata) {
#ifdef TUNED
  return params.head_dim > 64 ? sm80::attend_with<128, BLOCK_M, BLOCK_N, WARPS, kVarlen>(params, stream, metadata)
                              : sm80::attend_with<64, BLOCK_M, BLOCK_N, WARPS, kVarlen>(params, stream, metadata);
#else
  return kVarlen ? sm80::attend_varlen(params, stream, metadata) : sm80::attend(params, stream);
#endif
}

extern "C" int attention_takes_bounds() { return 1; }

#if GPT2_DTYPE != GPT2_MATMUL
extern "C" size_t attention_workspace_bytes(const AttentionArgs* args) {
  return sm80::operand_bytes<Operand>(attention_params_of(*args), metadata_of(*args));
}
#endif

extern "C" int attention(const AttentionArgs* args) {
  const AttentionMetadata metadata = metadata_of(*args);
  AttentionParams<Operand, Storage> params;
  GPT2_TRY(sm80::with_operands(attention_params_of(*args), metadata, args->call, params));
  return (metadata ? run<true> : run<false>)(params, args->call.stream, metadata);
}
