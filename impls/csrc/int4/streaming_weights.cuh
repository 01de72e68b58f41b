// Four-bit weights for the streaming GEMM. A stage has a piece of each strip, and then of a folded norm's weight.
#pragma once

#include "../common/few_rows/streaming_weights.cuh"

namespace gpt2::int4_weights {

template <class Tile, bool kFolded>
struct StreamedWeights {
  static constexpr int kStrips = Tile::kColumns / kStripColumns, kDepth = Tile::kKBlocks * kBlockK;
  static constexpr int kPieceBytes = strip_bytes(kDepth), kGammaOffset = kStrips * kPieceBytes;
  static constexpr int kBytes = kGammaOffset + kFolded * kDepth * sizeof(Operand);

  cudaError_t describe(const PackedLinear&) { return cudaSuccess; }

  __device__ __forceinline__ static int depth(const PackedLinear& layer, int2 at) {
    return min(layer.in - at.y * kBlockK, kDepth);
  }
  __device__ __forceinline__ static int strips(const PackedLinear& layer, int2 at) {
    return min((layer.out - at.x) / kStripColumns, kStrips);
  }

  __device__ __forceinline__ static const unsigned char* piece(const PackedLinear& layer, int2 at, int strip) {
    return layer.strip(at.x / kStripColumns + strip) + header_offset(at.y);
  }

  __device__ __forceinline__ static int bytes(const PackedLinear& layer, int2 at) {
    return strips(layer, at) * strip_bytes(depth(layer, at)) + kFolded * depth(layer, at) * sizeof(Operand);
  }

  __device__ __forceinline__ void load(uint32_t to, ptx::Mbarrier& full, const PackedLinear& layer, int2 at,
                                       ptx::Eviction eviction) const {
#pragma unroll 1
    for (int strip = 0; strip < strips(layer, at); ++strip) {
      ptx::bulk_load(to + strip * kPieceBytes, full, piece(layer, at, strip), strip_bytes(depth(layer, at)), eviction);
    }
    if constexpr (kFolded) {
      ptx::bulk_load(to + kGammaOffset, full, layer.gamma() + at.y * kBlockK, depth(layer, at) * sizeof(Operand),
                     ptx::Eviction::kNormal);
    }
  }

  __device__ __forceinline__ void prefetch(const PackedLinear& layer, int2 at) const {
#pragma unroll 1
    for (int strip = 0; strip < strips(layer, at); ++strip)
      ptx::prefetch_to_l2(piece(layer, at, strip), strip_bytes(depth(layer, at)));
  }

  __device__ __forceinline__ static StripShare read(uint32_t stage, int strip, int k_block, unsigned lane) {
    const uint32_t own = stage + strip * kPieceBytes;
    const float2 headers = ptx::load_shared_pair(own + header_offset(k_block) + lane / 4 * 8);
    const Vec8<Operand> codes = ptx::load_shared(own + brick_offset(k_block) + lane * 16);
    StripShare share;
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      Vec8<Operand> gamma;
      if constexpr (kFolded)
        gamma = ptx::load_shared(stage + kGammaOffset + k_block * kBoxRowBytes + lane % 4 * 32 + chunk * 16);
      share.upper[chunk] = dequantised<kFolded>(codes.words[chunk], __float_as_uint(headers.x), gamma);
      share.lower[chunk] = dequantised<kFolded>(codes.words[2 + chunk], __float_as_uint(headers.y), gamma);
    }
    return share;
  }
};

}  // namespace gpt2::int4_weights
