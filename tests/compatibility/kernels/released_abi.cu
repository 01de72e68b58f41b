// What the released headers declare. Fields may be appended, and nothing here may change.
#include <cstddef>
#include <type_traits>

// The types that the test expects, which it passes as tunables.
#if !defined(STORAGE) || !defined(OPERAND) || !defined(DTYPE_MACRO) || !defined(MATMUL_MACRO)
#error "Give params.qkv.storage, operand, dtype_macro and matmul_macro."
#endif

#define FIELD(Struct, name, Type, offset)                                                          \
  static_assert(std::is_same_v<decltype(Struct::name), Type>, #Struct "::" #name " changed type"); \
  static_assert(offsetof(Struct, name) == offset, #Struct "::" #name " moved")

#include "gpt2block.h"

static_assert(GPT2_BF16 == 1 && GPT2_FP16 == 2 && GPT2_FP32 == 3 && GPT2_TF32 == 4);
static_assert(GPT2_DTYPE == DTYPE_MACRO && GPT2_MATMUL == MATMUL_MACRO);
static_assert(std::is_same_v<Storage, STORAGE> && std::is_same_v<Operand, OPERAND>);

// Kernels rely on the header for these, and include nothing else.
static_assert(sizeof(__nv_bfloat16) == 2 && sizeof(__half) == 2 && cudaSuccess == 0);

FIELD(Call, size, uint64_t, 0);
FIELD(Call, stream, cudaStream_t, 8);
FIELD(Call, workspace, void*, 16);
FIELD(Call, packed, void*, 24);

FIELD(HeadsView, data, const Storage*, 0);
FIELD(HeadsView, batch_stride, int64_t, 8);
FIELD(HeadsView, seq_stride, int64_t, 16);
FIELD(HeadsView, head_stride, int64_t, 24);

FIELD(LayernormArgs, call, Call, 0);
FIELD(LayernormArgs, x, const Storage*, 32);
FIELD(LayernormArgs, weight, const Storage*, 40);
FIELD(LayernormArgs, bias, const Storage*, 48);
FIELD(LayernormArgs, out, Storage*, 56);
FIELD(LayernormArgs, rows, int64_t, 64);
FIELD(LayernormArgs, width, int64_t, 72);
FIELD(LayernormArgs, eps, float, 80);

FIELD(LinearArgs, call, Call, 0);
FIELD(LinearArgs, x, const Storage*, 32);
FIELD(LinearArgs, weight, const Storage*, 40);
FIELD(LinearArgs, bias, const Storage*, 48);
FIELD(LinearArgs, residual, const Storage*, 56);
FIELD(LinearArgs, out, Storage*, 64);
FIELD(LinearArgs, rows, int64_t, 72);
FIELD(LinearArgs, in_features, int64_t, 80);
FIELD(LinearArgs, out_features, int64_t, 88);

FIELD(AttentionArgs, call, Call, 0);
FIELD(AttentionArgs, q, HeadsView, 32);
FIELD(AttentionArgs, k, HeadsView, 64);
FIELD(AttentionArgs, v, HeadsView, 96);
FIELD(AttentionArgs, out, Storage*, 128);
FIELD(AttentionArgs, batch, int64_t, 136);
FIELD(AttentionArgs, seq, int64_t, 144);
FIELD(AttentionArgs, heads, int64_t, 152);
FIELD(AttentionArgs, head_dim, int64_t, 160);
FIELD(AttentionArgs, causal, int32_t, 168);
FIELD(AttentionArgs, scale, float, 172);
FIELD(AttentionArgs, keys, int64_t, 176);
FIELD(AttentionArgs, start, const int32_t*, 184);
FIELD(AttentionArgs, length, const int32_t*, 192);

FIELD(MlpArgs, call, Call, 0);
FIELD(MlpArgs, x, const Storage*, 32);
FIELD(MlpArgs, fc_weight, const Storage*, 40);
FIELD(MlpArgs, fc_bias, const Storage*, 48);
FIELD(MlpArgs, out_weight, const Storage*, 56);
FIELD(MlpArgs, out_bias, const Storage*, 64);
FIELD(MlpArgs, residual, const Storage*, 72);
FIELD(MlpArgs, out, Storage*, 80);
FIELD(MlpArgs, rows, int64_t, 88);
FIELD(MlpArgs, width, int64_t, 96);
FIELD(MlpArgs, inner, int64_t, 104);

#include "gpt2block_whole.h"

FIELD(WholeBlockArgs, call, Call, 0);
FIELD(WholeBlockArgs, ln_1_weight, const Storage*, 32);
FIELD(WholeBlockArgs, ln_1_bias, const Storage*, 40);
FIELD(WholeBlockArgs, qkv_weight, const Storage*, 48);
FIELD(WholeBlockArgs, qkv_bias, const Storage*, 56);
FIELD(WholeBlockArgs, proj_weight, const Storage*, 64);
FIELD(WholeBlockArgs, proj_bias, const Storage*, 72);
FIELD(WholeBlockArgs, ln_2_weight, const Storage*, 80);
FIELD(WholeBlockArgs, ln_2_bias, const Storage*, 88);
FIELD(WholeBlockArgs, fc_weight, const Storage*, 96);
FIELD(WholeBlockArgs, fc_bias, const Storage*, 104);
FIELD(WholeBlockArgs, out_weight, const Storage*, 112);
FIELD(WholeBlockArgs, out_bias, const Storage*, 120);
FIELD(WholeBlockArgs, x, const Storage*, 128);
FIELD(WholeBlockArgs, out, Storage*, 136);
FIELD(WholeBlockArgs, batch, int64_t, 144);
FIELD(WholeBlockArgs, seq, int64_t, 152);
FIELD(WholeBlockArgs, width, int64_t, 160);
FIELD(WholeBlockArgs, heads, int64_t, 168);
FIELD(WholeBlockArgs, inner, int64_t, 176);
FIELD(WholeBlockArgs, causal, int32_t, 184);
FIELD(WholeBlockArgs, eps, float, 188);
FIELD(WholeBlockArgs, scale, float, 192);

extern "C" int qkv(const LinearArgs*) { return 0; }
