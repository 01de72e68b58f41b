// What a folded RMSNorm's GEMM does with its results. Both outputs combine two columns, so the weights are packed with
// those side by side, where one thread has both.
//
// An Output has a `Row`, a thread's state for one row, in which the epilogue sets `rstd`. Its `finish` and its `Pair`
// are as in common/epilogue.cuh.
#pragma once

#include "../common/fragment.cuh"
#include "../common/head_dim.cuh"
#include "../common/rope.cuh"

namespace gpt2::llama {

__device__ __forceinline__ void store_four_if(bool wanted, Operand* to, const float (&values)[4]) {
  ptx::store_if(wanted, to, {pack_pair<Operand>(values[0], values[1]), pack_pair<Operand>(values[2], values[3])});
}

// qkv's: the bias, then RoPE. A head's columns 2i and 2i + 1 are its features i and i + kHeadDim / 2.
struct Rotary {
  static constexpr unsigned kHalf = kHeadDim / 2;
  Operand* out;
  TokenPositions positions;
  const float* inv_freq;
  float scale;
  int rotated;  // columns. The others turn by no angle

  struct Row {
    float position, rstd;
  };

  __device__ __forceinline__ Row row(int token) const { return {positions.of(token)}; }

  __device__ __forceinline__ static unsigned frequency_of(unsigned column) { return column % kHeadDim / 2; }
  __device__ __forceinline__ static unsigned feature_of(unsigned column) { return column - frequency_of(column); }

  template <class Tile>
  __device__ __forceinline__ void finish(const PackedLinear& layer, const Fragment<Tile>& fragment, int row, int group,
                                         Row own, const float (&values)[8]) const {
    const int column = fragment.first_column + group * kGroupColumns;
    const float4 four = *reinterpret_cast<const float4*>(inv_freq + frequency_of(column));
    const float frequencies[4] = {four.x, four.y, four.z, four.w};
    float bias[8], first[4], second[4];
    fragment.read(layer.bias(), group, bias);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Rotation rotation(column < rotated ? own.position : 0, frequencies[i], column < rotated ? scale : 1);
      const float2 turned =
          rotation.of(fmaf(values[2 * i], own.rstd, bias[2 * i]), fmaf(values[2 * i + 1], own.rstd, bias[2 * i + 1]));
      first[i] = turned.x;
      second[i] = turned.y;
    }
    Operand* to = out + int64_t(fragment.global_row(row)) * layer.out + feature_of(column);
    store_four_if(fragment.inside(row, group), to, first);
    store_four_if(fragment.inside(row, group), to + kHalf, second);
  }

  struct Pair {
    const TokenPositions& positions;
    Operand* to;
    float2 bias;
    float frequency, scale, position = 0;
    int token;

    __device__ __forceinline__ Pair(const Rotary& args, const PackedLinear& layer, int row, int column)
        : positions(args.positions),
          to(args.out + (int64_t(row) * layer.out + feature_of(column))),
          bias(*reinterpret_cast<const float2*>(layer.bias() + column)),
          frequency(column < args.rotated ? args.inv_freq[frequency_of(column)] : 0),
          scale(column < args.rotated ? args.scale : 1),
          token(row) {
      ptx::materialise(to);
    }

    __device__ __forceinline__ void fetch(bool wanted) {
      if (wanted) position = positions.of(token);
    }

    __device__ __forceinline__ void finish(float2 acc, float rstd) const {
      const float2 turned =
          Rotation(position, frequency, scale).of(fmaf(acc.x, rstd, bias.x), fmaf(acc.y, rstd, bias.y));
      const uint32_t both = pack_pair<Operand>(turned.x, turned.y);
      ptx::store_half_word(to, both);
      ptx::store_half_word(to + kHalf, both >> 16);
    }
  };
};

// The MLP's: SwiGLU. Columns 2i and 2i + 1 are the gate and up of output i.
struct Gated {
  Operand* out;

  struct Row {
    float rstd;
  };

  __device__ __forceinline__ Row row(int) const { return {}; }

  template <class Tile>
  __device__ __forceinline__ void finish(const PackedLinear& layer, const Fragment<Tile>& fragment, int row, int group,
                                         Row own, const float (&values)[8]) const {
    float hidden[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) hidden[i] = swiglu(values[2 * i] * own.rstd, values[2 * i + 1] * own.rstd);
    Operand* to = out + int64_t(fragment.global_row(row)) * (layer.out / 2) + fragment.first_column / 2;
    store_four_if(fragment.inside(row, group), to + group * kGroupColumns / 2, hidden);
  }

  struct Pair {
    Operand* to;

    __device__ __forceinline__ Pair(const Gated& args, const PackedLinear& layer, int row, int column)
        : to(args.out + (int64_t(row) * (layer.out / 2) + column / 2)) {
      ptx::materialise(to);
    }

    __device__ __forceinline__ void fetch(bool) {}

    __device__ __forceinline__ void finish(float2 acc, float rstd) const {
      ptx::store_half_word(to, pack_pair<Operand>(swiglu(acc.x * rstd, acc.y * rstd), 0));
    }
  };
};

}  // namespace gpt2::llama
