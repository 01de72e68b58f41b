// The extern "C" form of the five stages.
//
// A stage is one function, `int STAGE(const Args*)`, that launches its kernels on `call.stream` and returns a
// cudaError_t. It must not synchronise or allocate. Three more functions are optional:
//
//   size_t STAGE_workspace_bytes(const Args*)  scratch memory that it wants in `call.workspace`, uninitialised
//   size_t STAGE_packed_bytes(const Args*)     room for repacked weights
//   int STAGE_pack(const Args*)                fills `call.packed` once, outside the timing; sees only the weights
//                                              and their sizes
//
// Matrices are dense, row-major and 16-byte aligned, and weights are (in, out). Every tensor has the storage type.
// Fields are only ever appended, and `call.size` says how many bytes of the struct the caller filled.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

// A library is built for one pair of types, which the builder passes as GPT2_DTYPE and GPT2_MATMUL.
// One that is left undefined means float.
#define GPT2_BF16 1
#define GPT2_FP16 2
#define GPT2_FP32 3
#define GPT2_TF32 4
#define GPT2_FP8 5
#define GPT2_INT4 6

#if GPT2_DTYPE == GPT2_BF16
typedef __nv_bfloat16 Storage;
#elif GPT2_DTYPE == GPT2_FP16
typedef __half Storage;
#elif !defined(GPT2_DTYPE) || GPT2_DTYPE == GPT2_FP32
typedef float Storage;
#else
#error "GPT2_DTYPE is not a storage type. Define it as GPT2_BF16, GPT2_FP16 or GPT2_FP32."
#endif

#if GPT2_MATMUL == GPT2_BF16
typedef __nv_bfloat16 Operand;
#elif GPT2_MATMUL == GPT2_FP16
typedef __half Operand;
#elif !defined(GPT2_MATMUL) || GPT2_MATMUL == GPT2_FP32 || GPT2_MATMUL == GPT2_TF32
typedef float Operand;
#elif GPT2_MATMUL == GPT2_FP8 || GPT2_MATMUL == GPT2_INT4
// A linear layer quantises to these by itself, the second being weights=int4. Attention stays in 16 bits.
typedef Storage Operand;
#else
#error "GPT2_MATMUL is not an operand type. Define it as GPT2_BF16, _FP16, _FP32, _TF32, _FP8 or _INT4."
#endif

struct Call {
  uint64_t size;
  cudaStream_t stream;
  void* workspace;
  void* packed;
};

struct LayernormArgs {
  Call call;
  const Storage *x, *weight, *bias;
  Storage* out;
  int64_t rows, width;
  float eps;
};

// For qkv, where `residual` is null, and for proj.
struct LinearArgs {
  Call call;
  const Storage *x, *weight, *bias, *residual;
  Storage* out;
  int64_t rows, in_features, out_features;
};

// A (batch, seq, heads, head_dim) view. Strides count elements and are multiples of 16 bytes; the last one is 1.
struct HeadsView {
  const Storage* data;
  int64_t batch_stride, seq_stride, head_stride;
};

// Only a library that also exports `extern "C" int attention_takes_bounds() { return 1; }` is given padding or a cache.
// For any other, `keys` is `seq`, and `start` and `length` are null.
//
// Row b's valid keys are start[b] <= j < length[b], within 0 <= j < keys, and the others may hold anything, NaN too.
// Query i sits at key i + max(length[b] - seq, 0), so with a cache the last query sits at the last valid key. A query
// that sees no key gives zeros.
struct AttentionArgs {
  Call call;
  HeadsView q, k, v;
  Storage* out;  // dense (batch, seq, heads, head_dim)
  int64_t batch, seq, heads, head_dim;
  int32_t causal;
  float scale;
  int64_t keys;                   // the second size of k and v, at least `seq`
  const int32_t *start, *length;  // (batch,) on the device, or null for 0 and `keys`
};

// Of an FP8 cache: a value is its code times `*on_device`, or times `value` if that is null.
struct KvScale {
  const float* on_device;
  float value;
};

// For `paged_attention`, which a library with the attention of any family may also export. The new tokens are already
// in the pages. Position p of row b is slot p % page_size of page pages[b * pages_stride + p / page_size].
//
// In `attention`, `k` and `v` are the pools, with a page for each `batch_stride` and a slot for each `seq_stride`, at
// any alignment. `keys` is how many positions a row of the table has. Under `kv_fp8` their elements are e4m3 codes.
struct PagedAttentionArgs {
  AttentionArgs attention;
  const int32_t* pages;  // an entry without a valid key may hold anything
  int64_t pages_stride, page_count, page_size, kv_heads;
  int32_t kv_fp8;
  KvScale k_scale, v_scale;
};

struct MlpArgs {
  Call call;
  const Storage *x, *fc_weight, *fc_bias, *out_weight, *out_bias, *residual;
  Storage* out;
  int64_t rows, width, inner;
};

// A fusion of two steps follows the same rules, and has the same optional functions: `layernorm+qkv=FILE` calls
// `int layernorm_qkv(const LayernormQkvArgs*)`, and asks `layernorm_qkv_workspace_bytes` if there is one.

struct LayernormQkvArgs {
  Call call;
  const Storage *x, *norm_weight, *norm_bias, *weight, *bias;
  Storage* out;  // (rows, out_features)
  int64_t rows, width, out_features;
  float eps;
};

// The fields of AttentionArgs mean the same here. Padding and a cache need `attention_proj_takes_bounds`.
struct AttentionProjArgs {
  Call call;
  HeadsView q, k, v;
  const Storage *weight, *bias, *residual;
  Storage* out;  // (batch * seq, width), as the residual is
  int64_t batch, seq, heads, head_dim, width;
  int32_t causal;
  float scale;
  int64_t keys;
  const int32_t *start, *length;
};

struct ProjLayernormArgs {
  Call call;
  const Storage *x, *weight, *bias, *residual, *norm_weight, *norm_bias;
  Storage* out;           // the LayerNorm of new_residual
  Storage* new_residual;  // residual + x @ weight + bias
  int64_t rows, width;
  float eps;
};

// `x` is the residual too.
struct LayernormMlpArgs {
  Call call;
  const Storage *x, *norm_weight, *norm_bias, *fc_weight, *fc_bias, *out_weight, *out_bias;
  Storage* out;
  int64_t rows, width, inner;
  float eps;
};
