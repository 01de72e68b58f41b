// The streaming GEMM's tile, and its weights in 16 bits. int4/streaming_weights.cuh has the other format.
//
// A format has a stage's kBytes, and:
//   describe(layer)                  on the host
//   bytes(layer, at), load(...)      what the producer loads for the stage that starts at a column and a K block
//   prefetch(layer, at)              the same to L2
//   read(...)                        a lane's share of one K block of one strip of 16 columns
#pragma once

#include "../tensor_map.cuh"
#include "skinny_gemm.cuh"

namespace gpt2 {

// The consumer warps lie kWarpsN across the tile, each with kStrips strips, and kWarpsK along a stage, each with two of
// its K blocks. A stage has up to kMaxRows rows of x, and then the weights.
template <int kRowCount, int kWarpsAcross, int kWarpsAlong, int kWarpStrips = 1, int kResident = 2>
struct StreamingTile {
  static constexpr int kMaxRows = kRowCount, kWarpsN = kWarpsAcross, kWarpsK = kWarpsAlong, kStrips = kWarpStrips;
  static constexpr int kCtasPerSm = kResident;
  static constexpr int kColumns = 16 * kStrips * kWarpsN, kKBlocks = 2 * kWarpsK;
  static constexpr int kRowBytes = kKBlocks * kBoxRowBytes, kInputBytes = kMaxRows * kRowBytes;
  using OfWarps =
      SkinnyTile<round_up(kMaxRows, 8), 16 * kStrips, 32 * kWarpsK, kWarpsK, kResident>;  // one chunk at a time
};

// A box of such a map has the K blocks of some rows one behind the other.
inline cudaError_t by_k_block(CUtensorMap& map, const Operand* data, cuuint64_t rows, cuuint64_t depth,
                              cuuint32_t box_rows, cuuint32_t k_blocks) {
  return encode_map(map, data, {kBoxWidth, rows, depth / kBoxWidth}, {depth * sizeof(Operand), kBoxRowBytes},
                    {kBoxWidth, box_rows, k_blocks});
}

// Half `chunk` of a lane's 16 values of line `line` of such a box. A quad's lanes take neighbouring 32 bytes, so that
// under the swizzle the two rows which are read together lie on different banks.
__device__ __forceinline__ Vec8<Operand> read_line(uint32_t box, unsigned line, int chunk, unsigned lane) {
  return ptx::load_shared(box + line * kBoxRowBytes + ((lane % 4 * 2 + chunk) ^ line % 8) * 16);
}

// A lane's 16 inputs in two chunks, of column lane / 4 (upper) and of that column + 8 (lower).
struct StripShare {
  Vec8<Operand> upper[2], lower[2];
};

template <class Tile, bool kFolded>
struct PlainWeights {
  static constexpr int kBytes = Tile::kColumns * Tile::kRowBytes;
  CUtensorMap map;

  cudaError_t describe(const PackedLinear& layer) {
    return by_k_block(map, layer.weight(), layer.out, layer.in, Tile::kColumns, Tile::kKBlocks);
  }

  __device__ __forceinline__ static int bytes(const PackedLinear&, int2) { return kBytes; }

  __device__ __forceinline__ void load(uint32_t to, ptx::Mbarrier& full, const PackedLinear&, int2 at,
                                       ptx::Eviction eviction) const {
    ptx::tma_load_rows(to, full, map, at, eviction);
  }

  __device__ __forceinline__ void prefetch(const PackedLinear&, int2 at) const { ptx::prefetch_rows_to_l2(map, at); }

  __device__ __forceinline__ static StripShare read(uint32_t stage, int strip, int k_block, unsigned lane) {
    const unsigned line = k_block * Tile::kColumns + 16 * strip + lane / 4;
    return {{read_line(stage, line, 0, lane), read_line(stage, line, 1, lane)},
            {read_line(stage, line + 8, 0, lane), read_line(stage, line + 8, 1, lane)}};
  }
};

}  // namespace gpt2
