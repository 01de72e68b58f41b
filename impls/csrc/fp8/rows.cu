// The kernels that make FP8 codes of whole rows, a warp each, with a LayerNorm before or without.
#include "../common/epilogue_math.cuh"
#include "../common/gemm_problem.cuh"
#include "../common/layernorm.cuh"
#include "args.h"
#include "row_scale.cuh"

#ifndef WARPS
#define WARPS 8
#endif

namespace gpt2 {

template <int kCachedVecs>
__global__ void __launch_bounds__(WARPS* kWarp) fp8_layernorm(const QuantiseArgs args) {
  const PackedLinear next = {args.next.packed, int(args.width), int(args.next.out_features)};
  if (threadIdx.x == 0) next.prefetch_weights(args.rows);
  normalise_rows<kCachedVecs, WARPS, RowScale>(args, blockIdx.x);
}

// It reads its row twice, the second time from L1.
template <bool kGelu>
__global__ void __launch_bounds__(WARPS* kWarp) fp8_quantise(const QuantiseArgs args) {
  const int vecs = args.width / 8;
  const int64_t row = int64_t(blockIdx.x) * WARPS + threadIdx.x / kWarp;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (row >= args.rows) return;
  const auto for_each_vec = [&](auto visit) {
#pragma unroll 4
    for (int at = threadIdx.x % kWarp; at < vecs; at += kWarp) {
      float values[8];
      Vec8<Storage>(reinterpret_cast<const Vec8<Storage>*>(args.x)[row * vecs + at]).unpack(values);
      activate<kGelu>(values);
      visit(row * vecs + at, values);
    }
  };
  float largest = 0;
  for_each_vec([&](int64_t, float (&values)[8]) {
    for (float value : values) largest = fmaxf(largest, fabsf(value));
  });
  const float inverse_scale = RowScale::store(largest, args.scales + row);
  for_each_vec([&](int64_t at, float (&values)[8]) {
    multiply(values, inverse_scale);
    reinterpret_cast<Vec8<Fp8>*>(args.out)[at] = Vec8<Fp8>::pack(values);
  });
}

}  // namespace gpt2

using namespace gpt2;

extern "C" int quantise(const QuantiseArgs* args) {
  const Launch how = {unsigned(ceil_div(args->rows, WARPS)), WARPS * kWarp, args->call.stream};
  if (args->weight) {
    return with_cached_vecs(args->width,
                            [&](auto vecs) { return launch_spread<fp8_layernorm<decltype(vecs)::value>>(how, *args); });
  }
  return args->gelu ? launch_spread<fp8_quantise<true>>(how, *args) : launch_spread<fp8_quantise<false>>(how, *args);
}
