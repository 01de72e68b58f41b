// Converts fp32 weights to the layout of common/pack.cuh at memory bandwidth, since here that is part of every call.
//
// The unit of work is a strip: 768 rows of one group of 32 columns. Each warp of a CTA takes a tile of 64 of those
// rows. An SM reaches its bandwidth only by reading and writing whole cache lines. So a tile is staged in shared memory
// row by row, and eight neighbouring lanes then take four of its columns, which are four cache lines of the transposed
// matrix. The next strip is loading meanwhile. The column sums of a folded LayerNorm are reduced once, at the end, so
// until then no warp waits for another.
#pragma once

#include "../common/pack.cuh"
#include "../common/portable/copy.cuh"
#include "../ptx/tma.cuh"
#include "problem.cuh"

namespace gpt2::leetgpu {

constexpr int strips_in(const Layer& layer) { return layer.in / kWidth * (layer.out / kGroupColumns); }

struct LayerSource {
  const float *weight, *bias;
  bool folds;  // the LayerNorm goes into this layer
  PackedLinear packed;
  int first_strip;  // strips are numbered through the layers, in the order that the block needs them
};

// A warp's part of a strip.
struct WarpTile {
  const LayerSource& layer;
  int top, left;
};

// What a warp's tile adds to one column's sum and bias, in a folded layer.
struct ColumnTerms {
  float sum, bias;
};

constexpr int kLaneRows = Vec8<Operand>::kSize;
constexpr int kLaneColumns = 4;
constexpr int kWarpTileRows = 8 * kLaneRows;
constexpr int kTilesPerStrip = kWidth / kWarpTileRows;
constexpr int kChunksAcross = kGroupColumns / kLaneColumns;

// The LayerNorm's vectors, for a lane's rows.
struct NormVectors {
  float gamma[kLaneRows], beta[kLaneRows];
};

// Shared memory for one warp's tile. It is swizzled, so that the lanes which read down a column hit different banks.
struct Staging {
  float4 chunks[kWarpTileRows][kChunksAcross];

  __device__ __forceinline__ float4& at(unsigned row, unsigned chunk) {
    return chunks[row][chunk ^ row / kLaneRows % 8];
  }
};

template <int kMaxStrips>
struct ConversionMemory {
  Staging staging[kMaxStrips > 1 ? 2 : 1][kTilesPerStrip];
  ColumnTerms terms[kMaxStrips][kTilesPerStrip][kGroupColumns];
};

// A launch's part of the conversion: strips `begin` to `end`, taken round-robin by its CTAs from `first_cta` on.
struct Conversion {
  static constexpr int kLayers = 4;
  LayerSource layers[kLayers];
  const float *gamma, *beta;
  int begin, end, first_cta, ctas;

  __device__ __forceinline__ WarpTile tile(int strip, int index_in_strip) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kLayers; ++i) index += strip >= layers[i].first_strip;
    const LayerSource& layer = layers[index];
    const unsigned within = strip - layer.first_strip;
    const unsigned across = layer.packed.out / kGroupColumns;
    return {layer, int(within / across * kWidth) + index_in_strip * kWarpTileRows,
            int(within % across * kGroupColumns)};
  }

  // For kTilesPerStrip warps of a CTA that has at most kMaxStrips strips.
  template <int kMaxStrips>
  __device__ __forceinline__ void run(ConversionMemory<kMaxStrips>& memory) const {
    static_assert(kMaxStrips <= kTilesPerStrip);
    const int warp = threadIdx.x / kWarp;
    const int lane = threadIdx.x % kWarp;
    const int first = begin + blockIdx.x - first_cta;
    // Loads return in order, so after a `request` these would wait for the whole strip.
    NormVectors norm;
    const int row = warp * kWarpTileRows + own_row();
    portable::load(gamma + row, norm.gamma);
    portable::load(beta + row, norm.beta);
    if (first < end) request(tile(first, warp), memory.staging[0][warp]);
    ptx::cp_async_commit();
    const int finished = first + warp * ctas;  // the strip whose bias and column sums this warp writes
    const WarpTile own = tile(min(finished, end - 1), 0);
    ColumnTerms total = {0, own.layer.bias[own.left + lane]};
#pragma unroll 1
    for (int strip = first, turn = 0; strip < end; strip += ctas) {
      if (kMaxStrips > 1 && strip + ctas < end) request(tile(strip + ctas, warp), memory.staging[~turn & 1][warp]);
      ptx::cp_async_commit();
      convert(tile(strip, warp), memory.staging[turn & 1][warp], &norm, memory.terms[turn][warp]);
      __syncwarp();
      ++turn;
    }
    __syncthreads();
    if (finished >= end || own.top) return;
    if (own.layer.folds) {
#pragma unroll
      for (const auto& terms : memory.terms[warp]) {
        total.sum += terms[lane].sum;
        total.bias += terms[lane].bias;
      }
    }
    own.layer.packed.bias()[own.left + lane] = total.bias;
    own.layer.packed.column_sums()[own.left + lane] = total.sum;
  }

  // Converts one tile of a layer that does not fold, and not its bias.
  __device__ __forceinline__ static void run_alone(const WarpTile& tile, Staging& staging) {
    request(tile, staging);
    ptx::cp_async_commit();
    ptx::cp_async_commit();  // an empty group, where `run` has the next strip
    convert(tile, staging, nullptr, nullptr);
  }

 private:
  // The first of the rows of a tile that this thread converts.
  __device__ __forceinline__ static int own_row() { return threadIdx.x % 8 * kLaneRows; }

  // The loads are evict-first, so the fp32 weights leave L2 before anything that the block needs.
  __device__ __forceinline__ static void request(const WarpTile& tile, Staging& staging) {
    constexpr int kRowsAtOnce = kWarp / kChunksAcross;
    const int top = threadIdx.x % kWarp / kChunksAcross;
    const int out = tile.layer.packed.out;
    const int chunk = threadIdx.x % kChunksAcross;
    const float* from = tile.layer.weight + (tile.top + top) * out + tile.left + chunk * kLaneColumns;
#pragma unroll
    for (int row = 0; row < kWarpTileRows; row += kRowsAtOnce) {
      const uint32_t to = __cvta_generic_to_shared(&staging.at(top + row, chunk));
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from + row * out),
                   "l"(uint64_t(ptx::Eviction::kFirst))
                   : "memory");
    }
  }

  // Waits for the tile, whose copies are the warp's last cp.async group but one.
  __device__ __forceinline__ static void convert(const WarpTile& tile, Staging& staging, const NormVectors* norm,
                                                 ColumnTerms* terms) {
    const LayerSource& layer = tile.layer;
    const int lane = threadIdx.x % kWarp;
    const int top = own_row();
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncwarp();
#pragma unroll 1
    for (int skipped = 0; skipped < kChunksAcross; skipped += kWarp / 8) {
      const int chunk = skipped + lane / 8;
      float columns[kLaneColumns][kLaneRows];
#pragma unroll
      for (int k = 0; k < kLaneRows; ++k) {
        const float4 four = staging.at(top + k, chunk);
        columns[0][k] = four.x;
        columns[1][k] = four.y;
        columns[2][k] = four.z;
        columns[3][k] = four.w;
      }
      if (norm && layer.folds) {
        ColumnTerms added[kLaneColumns];
#pragma unroll
        for (int n = 0; n < kLaneColumns; ++n) added[n] = fold(columns[n], *norm);
#pragma unroll
        for (int n = 0; n < kLaneColumns; ++n) {
          if (lane % 8 == 0) terms[chunk * kLaneColumns + n] = added[n];
        }
      }
#pragma unroll
      for (int n = 0; n < kLaneColumns; ++n) {
        const int row = tile.left + permuted(chunk * kLaneColumns + n);
        portable::store(layer.packed.weight() + row * layer.packed.in + tile.top + top, columns[n]);
      }
    }
  }

  // Multiplies by gamma, and gives the tile's terms for this column.
  __device__ __forceinline__ static ColumnTerms fold(float (&column)[kLaneRows], const NormVectors& norm) {
    ColumnTerms own = {};
#pragma unroll
    for (int k = 0; k < kLaneRows; ++k) {
      own.bias += column[k] * norm.beta[k];
      column[k] *= norm.gamma[k];
    }
    Vec8<Operand>::pack(column).unpack(column);  // only sums of the weights as rounded cancel a row's mean
#pragma unroll
    for (float value : column) own.sum += value;
    return {lane_sum<8>(own.sum), lane_sum<8>(own.bias)};
  }
};

}  // namespace gpt2::leetgpu
