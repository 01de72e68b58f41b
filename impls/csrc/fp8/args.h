// The arguments of the FP8 entry points. Python mirrors these structs with ctypes.
#pragma once

#include "../common/math.cuh"

// The packed layer that takes a kernel's result, if that is known, for the kernel to prefetch.
struct NextLayer {
  void* packed;
  int64_t out_features;
};

// Each row of `x` as FP8 codes and one scale: after a LayerNorm if there is a `weight`, or else after GELU if asked.
struct QuantiseArgs {
  Call call;
  const Storage *x, *weight, *bias;
  gpt2::Fp8* out;
  float* scales;
  int64_t rows, width;
  float eps;
  int32_t gelu;
  NextLayer next;
};

struct Fp8LinearArgs {
  Call call;
  const Storage *weight, *bias;  // these three are read by packing alone
  const float* weight_scale;
  const void* x;
  const float* x_scales;
  const Storage* residual;
  void* out;
  const float* out_scale;  // where `out` is codes
  int64_t rows, in_features, out_features;
  int64_t scale_stride;  // 1 if each row has a scale, and 0 if one serves all
  NextLayer next;
};
