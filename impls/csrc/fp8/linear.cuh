// A linear layer with FP8 operands, on the architecture's persistent GEMM. Each source adds an epilogue.
#pragma once

#include "../common/arch.cuh"
#include "args.h"

namespace gpt2::fp8 {

// Wraps a 16-bit epilogue. The accumulators count in units of the two operands' scales, so the initial values are
// divided by that and the sums multiplied.
template <class Epilogue>
struct Dequantised : Epilogue {
  const float* x_scales;
  int scale_stride;

  template <class Tile>
  struct Thread : Epilogue::template Thread<Tile> {
    using Base = typename Epilogue::template Thread<Tile>;
    float scales[Tile::kThreadRows];

    __device__ __forceinline__ Thread(const Dequantised& args, const PackedLinear& layer, Fragment<Tile> fragment)
        : Base(args, layer, fragment) {
      if (args.scale_stride) ptx::pdl_wait();  // the previous kernel writes a row's scale
#pragma unroll
      for (int row = 0; row < Tile::kThreadRows; ++row) {
        const int at = args.scale_stride * min(fragment.global_row(row), fragment.rows - 1);
        scales[row] = __ldcg(args.x_scales + at) * *layer.scale();
      }
    }

    __device__ __forceinline__ void init(int row, int group, float (&values)[8]) {
      Base::init(row, group, values);
      multiply(values, __fdividef(1, scales[row]));
    }

    __device__ __forceinline__ void after_products(Accumulator<Tile>& acc) const {
      acc.for_each_vec([&](int row, int, float (&values)[8]) { multiply(values, scales[row]); });
    }

    __device__ __forceinline__ void after_tile(Accumulator<Tile>&) const {}  // no LayerNorm is folded, so no moments
  };
};

inline GemmProblem problem_of(const Fp8LinearArgs& args) {
  return {static_cast<const LinearOperand*>(args.x),
          int(args.rows),
          {args.call.packed, int(args.in_features), int(args.out_features)},
          {args.next.packed, int(args.out_features), int(args.next.out_features)}};
}

template <class Kernel, class Tiles, class Epilogue>
cudaError_t launch_linear(const Fp8LinearArgs& args, const GemmProblem& problem, const Epilogue& epilogue) {
  const Dequantised<Epilogue> wrapped = {epilogue, args.x_scales, int(args.scale_stride)};
  return Tiles::template launch<Kernel>(problem, wrapped, args.call.stream);
}

}  // namespace gpt2::fp8

using namespace gpt2;
using namespace gpt2::fp8;

extern "C" size_t linear_packed_bytes(const Fp8LinearArgs* args) { return problem_of(*args).layer.bytes(); }

extern "C" int linear_pack(const Fp8LinearArgs* args) {
  Linear layer = {args->weight, args->bias};
  layer.scale = args->weight_scale;
  return pack(layer, problem_of(*args).layer, args->call.stream);
}
