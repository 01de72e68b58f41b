// The epilogue that applies an RMSNorm whose weight is folded into the GEMM's: RMSNorm(x) W = (x W') / rms(x). It gets
// each row's sum of squares as a folded LayerNorm does, and hands the results to an Output of outputs.cuh.
#pragma once

#include "../fused/folded_norm.cuh"

namespace gpt2::llama {

template <class Output, class Source>
struct FoldedRms {
  Output output;
  float eps;
  Source source;

  template <class Tile>
  struct Thread : fused::MomentHooks<Tile, Source> {
    using Base = fused::MomentHooks<Tile, Source>;
    using Base::fragment, Base::kAtEnd;
    const FoldedRms& args;
    const PackedLinear& layer;
    typename Output::Row rows[Tile::kThreadRows];

    __device__ __forceinline__ Thread(const FoldedRms& args, const PackedLinear& layer, Fragment<Tile> fragment)
        : Base(args.source, fragment), args(args), layer(layer) {
      if constexpr (!kAtEnd) find_rows();
    }

    __device__ __forceinline__ void find_rows() {
      Moments moments[Tile::kThreadRows] = {};
      Base::gather(moments);
#pragma unroll
      for (int row = 0; row < Tile::kThreadRows; ++row) {
        rows[row] = args.output.row(min(fragment.global_row(row), fragment.rows - 1));
        rows[row].rstd = rsqrtf(__fdividef(lane_sum<4>(moments[row].squares), layer.in) + args.eps);
      }
    }

    __device__ __forceinline__ void init(int, int, float (&values)[8]) {
#pragma unroll
      for (float& value : values) value = 0;
    }

    __device__ __forceinline__ void after_mainloop() {
      if constexpr (kAtEnd) find_rows();
    }

    __device__ __forceinline__ void finish(int row, int group, float (&values)[8]) {
      args.output.finish(layer, fragment, row, group, rows[row], values);
    }
  };

  struct Pair {
    static constexpr bool kNeedsMoments = true;
    typename Output::Pair output;
    float inverse_width, eps;

    __device__ __forceinline__ Pair(const FoldedRms& args, const PackedLinear& layer, int row, int column)
        : output(args.output, layer, row, column), eps(args.eps) {
      inverse_width = __fdividef(1, layer.in);
      ptx::materialise(inverse_width);
    }

    __device__ __forceinline__ void fetch(bool wanted) { output.fetch(wanted); }

    __device__ __forceinline__ void finish(float2 acc, Moments moments) const {
      output.finish(acc, rsqrtf(fmaf(moments.squares, inverse_width, eps)));
    }
  };
};

}  // namespace gpt2::llama
