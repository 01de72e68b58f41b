// The streaming GEMM's tile, and its weights in 16 bits. int4/streaming_weights.cuh has the other format.
//
// A format has a stage's kBytes, how many stages' loads are kInFlight, and:
//   describe(layer)             on the host
//   bytes(layer, k), load(...)  what the producer loads for the stage of a strip that starts at input k
//   Inputs                      a warp's slice of the rows. `load` reads what else the format needs for a slice, and
//                               `prepare` makes both ready for every strip
//   multiply(...)               adds the products of a warp's part of a stage to a strip's accumulators
//   pair_of(r)                  which of a strip's pairs of columns is rows r and r + 8 of the MMA
//   output_of(column)           which output a packed column is
#pragma once

#include "../pack.cuh"
#include "../tensor_map.cuh"
#include "warp_sums.cuh"

namespace gpt2 {

static __device__ const uint4 zero_k_block[kBoxRowBytes / sizeof(uint4)] = {};

// A stage is kStageK inputs of one strip, of which each consumer warp takes a slice. A warp multiplies up to kStrips
// strips by the same slice of the rows, which it keeps in registers.
template <int kRowCount, int kStripCount, int kWarpCount = 8>
struct StreamingTile {
  static constexpr int kRows = kRowCount, kStrips = kStripCount, kWarps = kWarpCount;
  static constexpr int kColumns = kStrips * kStripColumns, kMmasN = kRows / 8;
  static constexpr int kSliceK = 128, kChunkK = 32, kChunks = kSliceK / kChunkK, kStageK = kWarps * kSliceK;
  using Accumulator = float[kStrips][kMmasN][4];
  // As in the skinny GEMM, a lane has eight neighbouring values of a chunk, in row lane / 4 of each eight.
  using Slice = Vec8<Operand>[kMmasN][kChunks];

  // This lane's part of the slice of `row` that starts at `k`.
  __device__ __forceinline__ static void load(Vec8<Operand> (&chunks)[kChunks], const Operand* row, int size, int k,
                                              unsigned lane) {
    const Operand* first = row + (k + lane % 4 * 8);
    const Operand* second = block_after(first, size, k);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      chunks[chunk] = ptx::load_streaming((chunk < 2 ? first : second) + chunk % 2 * kChunkK);
    }
  }

  // The same in whole lines of 128 bytes, since many half lines fill L1 and stall the reads of shared memory too. Two
  // neighbouring quads load one of their `rows` together and then the other, so `exchange` has to follow.
  __device__ __forceinline__ static void load_lines(Vec8<Operand> (&chunks)[kChunks], const Operand* const (&rows)[2],
                                                    int size, int k, unsigned lane) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Operand* first = rows[chunk % 2] + (k + (lane % 8 ^ chunk % 2 * 4) * 8);
      chunks[chunk] = ptx::load_streaming(chunk < 2 ? first : block_after(first, size, k));
    }
  }

  // Of each line, a quad has its own row's first half, and the second half of its neighbour's.
  __device__ __forceinline__ static void exchange(Slice& x, unsigned lane) {
    const bool is_odd = lane / 4 % 2;
#pragma unroll
    for (int i = 0; i < kMmasN * kChunks / 2; ++i) {
      Vec8<Operand>* halves = x[i % kMmasN] + i / kMmasN * 2;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint32_t of_even = halves[0].words[word], of_odd = halves[1].words[word];
        halves[0].words[word] = is_odd ? of_odd : of_even;
        halves[1].words[word] = __shfl_xor_sync(kAllLanes, is_odd ? of_even : of_odd, 4);
      }
    }
  }

 private:
  // If the row's `size` leaves a slice only one K block, the other is loaded from zeros. ptxas may wait for a
  // predicated load at once, and repeats a select for every strip.
  __device__ __forceinline__ static const Operand* block_after(const Operand* first, int size, int k) {
    return k + kBoxWidth < size ? first + kBoxWidth : reinterpret_cast<const Operand*>(zero_k_block);
  }
};

template <class Tile, bool kFolded>
struct PlainWeights {
  static constexpr int kBytes = kStripColumns * Tile::kStageK * sizeof(Operand), kInFlight = 2;
  CUtensorMap map;

  cudaError_t describe(const PackedLinear& layer) {
    return by_k_block(map, layer.weight(), layer.out, layer.in, kStripColumns, Tile::kStageK / kBoxWidth);
  }

  __device__ __forceinline__ static int bytes(const PackedLinear&, int) { return kBytes; }

  __device__ __forceinline__ void load(uint32_t to, ptx::Mbarrier& full, const PackedLinear&, int strip, unsigned k,
                                       ptx::Eviction eviction) const {
    ptx::tma_load_rows(to, full, map, {strip * kStripColumns, int(k / kBoxWidth)}, eviction);
  }

  struct Inputs {
    typename Tile::Slice x;

    __device__ __forceinline__ void load(const PackedLinear&, int, unsigned) {}
    __device__ __forceinline__ void prepare() {}
  };

  // Under the swizzle, the two quads that read together then lie on different banks.
  __device__ __forceinline__ static unsigned pair_of(unsigned r) { return r / 4 * 4 + r % 2 * 2 + r / 2 % 2; }

  __device__ __forceinline__ static int output_of(unsigned column) { return permuted_in_group(column); }

  __device__ __forceinline__ static void multiply(float (&acc)[Tile::kMmasN][4], const Inputs& inputs, uint32_t stage,
                                                  int warp, unsigned lane) {
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const auto read = [&](unsigned column) {
        const unsigned k_block = (warp * Tile::kSliceK + chunk * Tile::kChunkK) / kBoxWidth;
        const unsigned line = k_block * kStripColumns + column;
        return ptx::load_shared(stage + line * kBoxRowBytes + ((chunk % 2 * 4 + lane % 4) ^ column % 8) * 16);
      };
      const Vec8<Operand> upper = read(2 * pair_of(lane / 4)), lower = read(2 * pair_of(lane / 4) + 1);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kMmasN; ++i) {
        const int n = i % Tile::kMmasN, word = i / Tile::kMmasN * 2;
        const uint32_t *a = upper.words + word, *b = lower.words + word, *x = inputs.x[n][chunk].words + word;
        ptx::mma_sync<Operand>(acc[n], acc[n] + 2, {a[0], b[0], a[1], b[1]}, x[0], x[1]);
      }
    }
  }
};

}  // namespace gpt2
