// Turns fp32 weights into the layout of pack.cuh, at the speed of memory, since here that is part of every call.
//
// The unit of work is a strip: 768 rows of one group of 32 columns. A warp takes 32 rows of it at a time. A lane loads
// eight rows of four columns, which are four octets of the transposed matrix, so nothing passes through shared memory
// but the column sums of a folded LayerNorm. Those are added up once, at the end, so warps never wait for each other
// while they have loads to issue.
#pragma once

#include "../../cuda/common/portable/copy.cuh"
#include "../../cuda/hopper/pack.cuh"
#include "problem.cuh"

namespace gpt2::entry {

using hopper::kGroup;
using hopper::Packed;

constexpr int strips_in(const Layer& layer) { return layer.in / kWidth * (layer.out / kGroup); }

struct Source {
  const float *weight, *bias;
  const float *gain, *shift;  // of the LayerNorm to fold in, or null
  Packed packed;
  int first_strip;  // strips are numbered through the layers, in the order that the block needs them
};

struct Strip {
  const Source& layer;
  int top, left;
};

// What a warp's rows add to a column of a folded layer.
struct ColumnTerms {
  float sum, shifted;
};

// A launch's part of the conversion: strips `begin` to `end`, dealt in turn to its CTAs from `first_cta` on.
struct Conversion {
  static constexpr int kLayers = 4;
  Source layers[kLayers];
  int begin, end, first_cta, ctas;

  __device__ __forceinline__ Strip strip(int number) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kLayers; ++i) index += number >= layers[i].first_strip;
    const Source& layer = layers[index];
    const unsigned within = number - layer.first_strip, across = layer.packed.out / kGroup;
    return {layer, int(within / across * kWidth), int(within % across * kGroup)};
  }

  // For a CTA of kWarps warps that has at most as many strips. `terms` is in shared memory, with an entry for each.
  template <int kWarps>
  __device__ __forceinline__ void run(ColumnTerms (*terms)[kWarps][kGroup]) const {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, first = begin + blockIdx.x - first_cta;
    const int finished = first + warp * ctas;  // the strip whose vectors this warp writes, a lane a column
    const Strip own = strip(min(finished, end - 1));
    ColumnTerms total = {0, own.layer.bias[own.left + lane]};
#pragma unroll 1
    for (int number = first, turn = 0; number < end; number += ctas, ++turn) {
      convert<kWidth / kWarps>(strip(number), warp, lane, terms[turn][warp]);
    }
    __syncthreads();
    if (finished >= end || own.top) return;
    if (own.layer.gain) {
#pragma unroll
      for (const auto& of_warp : terms[warp]) total.sum += of_warp[lane].sum, total.shifted += of_warp[lane].shifted;
    }
    own.layer.packed.bias()[own.left + lane] = total.shifted;
    own.layer.packed.column_sums()[own.left + lane] = total.sum;
  }

 private:
  // One warp's kRows rows of a strip.
  template <int kRows>
  __device__ __forceinline__ static void convert(const Strip& strip, int warp, int lane, ColumnTerms (&terms)[kGroup]) {
    constexpr int kSquares = kRows / kWarp, kDown = Octet<Operand>::kSize, kAcross = 4;
    static_assert(kSquares * kWarp == kRows);
    const Source& layer = strip.layer;
    const int in = layer.packed.in, out = layer.packed.out;
    // Bits 0 and 4 of the lane pick the rows, so any eight neighbouring lanes both load and store whole sectors.
    const int top = strip.top + warp * kRows + (lane % 2 + lane / 16 * 2) * kDown, left = lane / 2 % 8 * kAcross;

    float values[kSquares][kAcross][kDown];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
#pragma unroll
      for (int k = 0; k < kDown; ++k) {  // marked as read once, so they leave L2 before anything that the block needs
        const float* from = layer.weight + (top + square * kWarp + k) * out + strip.left + left;
        const float4 four = __ldcs(reinterpret_cast<const float4*>(from));
        auto& to = values[square];
        to[0][k] = four.x, to[1][k] = four.y, to[2][k] = four.z, to[3][k] = four.w;
      }
    }
    if (layer.gain) fold(values, layer.gain + top, layer.shift + top, terms + left);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        Operand* to = layer.packed.weight() + (strip.left + hopper::shuffled(left + n)) * in + top + square * kWarp;
        portable::store(to, values[square][n]);
      }
    }
  }

  // Applies the gains, and leaves the warp's terms for this lane's columns.
  template <int kSquares, int kAcross, int kDown>
  __device__ __forceinline__ static void fold(float (&values)[kSquares][kAcross][kDown], const float* gain,
                                              const float* shift, ColumnTerms* terms) {
    ColumnTerms own[kAcross] = {};
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      float gains[kDown], shifts[kDown];
      portable::load(gain + square * kWarp, gains), portable::load(shift + square * kWarp, shifts);
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        float (&column)[kDown] = values[square][n];
#pragma unroll
        for (int k = 0; k < kDown; ++k) own[n].shifted += column[k] * shifts[k], column[k] *= gains[k];
        Octet<Operand>::pack(column).unpack(column);  // only sums of the weights as rounded cancel a row's mean
#pragma unroll
        for (float value : column) own[n].sum += value;
      }
    }
    const auto down_the_warp = [](float value) {
      value += __shfl_xor_sync(kAllLanes, value, 1);
      return value + __shfl_xor_sync(kAllLanes, value, 16);
    };
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
      const ColumnTerms total = {down_the_warp(own[n].sum), down_the_warp(own[n].shifted)};
      if (threadIdx.x % 2 == 0 && threadIdx.x % kWarp < 16) terms[n] = total;
    }
  }
};

}  // namespace gpt2::entry
