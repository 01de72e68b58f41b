// Four-bit weights for the streaming GEMM, where a warp's slice is one group.
//
// Subtracting the zero point and scaling each weight would take longer than the weights' way from memory. So the tensor
// cores get the biased codes, and those two are applied to a group's sums in fp32:
//
//     Σ x (code − zero) scale = (Σ x (bias + code) − (bias + zero) Σ x) scale
//
// A folded norm's weight multiplies x.
#pragma once

#include "../common/few_rows/streaming_weights.cuh"

namespace gpt2::int4_weights {

template <class Tile, bool kFolded>
struct StreamedWeights {
  static_assert(Tile::kSliceK == kGroup);
  static constexpr int kBytes = strip_bytes(Tile::kStageK), kInFlight = (Tile::kRows > 8 ? 24 : 32) / Tile::kWarps;

  cudaError_t describe(const PackedLinear&) { return cudaSuccess; }

  __device__ __forceinline__ static int bytes(const PackedLinear& layer, int k) {
    return strip_bytes(min(layer.in - k, Tile::kStageK));
  }

  __device__ __forceinline__ void load(uint32_t to, ptx::Mbarrier& full, const PackedLinear& layer, int strip, int k,
                                       ptx::Eviction eviction) const {
    ptx::bulk_load(to, full, layer.strip(strip) + strip_bytes(k), bytes(layer, k), eviction);
  }

  struct Inputs {
    typename Tile::Slice x;
    Vec8<Operand> gamma[Tile::kChunks];
    float sums[Tile::kMmasN][4];  // of x, laid out as the accumulators

    __device__ __forceinline__ void load(const PackedLinear& layer, int k, unsigned lane) {
      if constexpr (kFolded) Tile::load(gamma, layer.gamma(), layer.in, k, lane);
    }

    __device__ __forceinline__ void prepare() {
#pragma unroll
      for (int n = 0; n < Tile::kMmasN; ++n) {
        for (float& sum : sums[n]) sum = 0;
#pragma unroll
        for (int i = 0; i < 2 * Tile::kChunks; ++i) {
          uint32_t* words = x[n][i / 2].words + i % 2 * 2;
#pragma unroll
          for (int j = 0; j < 2 * kFolded; ++j) words[j] = product(words[j], gamma[i / 2].words[i % 2 * 2 + j]);
          ptx::mma_sync<Operand>(sums[n], sums[n] + 2, {kOnes, kOnes, kOnes, kOnes}, words[0], words[1]);
        }
      }
    }
  };

  __device__ __forceinline__ static unsigned pair_of(unsigned r) { return r; }
  __device__ __forceinline__ static int output_of(unsigned column) { return column; }

  // A short last group is multiplied whole: any bits are finite codes, and x is zero there.
  __device__ __forceinline__ static void multiply(float (&acc)[Tile::kMmasN][4], const Inputs& inputs, uint32_t stage,
                                                  int warp, unsigned lane) {
    constexpr int kChains = Tile::kMmasN == 1 ? 2 : 1;  // of dependent MMAs, for each eight rows
    const uint32_t group = stage + warp * kGroupBytes;
    const Vec8<Operand> pieces[2] = {ptx::load_shared(group + piece_offset(0, lane / 4, lane % 4)),
                                     ptx::load_shared(group + piece_offset(1, lane / 4, lane % 4))};
    const float2 headers = ptx::load_shared_pair(group + header_offset(lane / 4));
    float products[kChains][Tile::kMmasN][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * Tile::kChunks; ++i) {
      const int chunk = i / 2, step = i % 2;
      const uint32_t upper = pieces[chunk / 2].words[chunk % 2], lower = pieces[chunk / 2].words[2 + chunk % 2];
      const ptx::MmaOperand codes = {biased_codes(upper, 2 * step), biased_codes(lower, 2 * step),
                                     biased_codes(upper, 2 * step + 1), biased_codes(lower, 2 * step + 1)};
#pragma unroll
      for (int n = 0; n < Tile::kMmasN; ++n) {
        const uint32_t* x = inputs.x[n][chunk].words + 2 * step;
        ptx::mma_sync<Operand>(products[step % kChains][n], products[step % kChains][n] + 2, codes, x[0], x[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * Tile::kMmasN; ++i) {
      const int n = i / 4, j = i % 4;
      const auto [scale, zero] = unpack_pair<Operand>(__float_as_uint(j / 2 ? headers.y : headers.x));
      float sum = fmaf(-zero, inputs.sums[n][j % 2], products[0][n][j]);
      if constexpr (kChains > 1) sum += products[1][n][j];
      acc[n][j] = fmaf(scale, sum, acc[n][j]);
    }
  }
};

}  // namespace gpt2::int4_weights
