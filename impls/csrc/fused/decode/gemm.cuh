// One CTA's share of a GEMM with few rows, on mma.sync: kColumns outputs, whose weights are loaded into registers
// before the input is ready. The weights are packed as in common/pack.cuh.
//
// The warps split K in chunks of 32, and reduce their accumulators through shared memory. A lane holds eight
// neighbouring weights of a chunk, where mma.sync expects two pairs in each of two steps. The order along K does not
// matter, so that is right as long as the lane takes the same eight activations.
#pragma once

#include "../../common/epilogue_math.cuh"
#include "../../common/pack.cuh"
#include "../../common/portable/copy.cuh"
#include "../../ptx/mma.cuh"
#include "activations.cuh"

namespace gpt2::fused::decode {

constexpr int kMaxColumns = 32;

template <int kTileK>
struct SkinnyGemmMemory {
  float2 acc[kCtaWarps][kRowsPerMma * kMaxColumns / 2];
  Moments moments[kRowsPerMma][kCtaWarps];
  ActivationTile<kTileK> activations;
};

// In kPendingResidual, the residual is a result of this launch.
enum class Epilogue { kNorm, kNormGelu, kResidual, kPendingResidual };

// A K tile is kChunks chunks for each warp. At GPT-2's own width that is all of K; wider models load their further
// weights from L2.
template <int kColumns, int kChunks, Epilogue kEpilogue, class Source = PendingRows>
struct SkinnyGemm {
  static constexpr int kTiles = kColumns / 8;
  static constexpr int kPairs = kColumns / 2;
  static constexpr int kTileK = kCtaWarps * kChunks * kChunkK;
  static constexpr bool kNorm = kEpilogue == Epilogue::kNorm || kEpilogue == Epilogue::kNormGelu;
  static_assert(kColumns <= kMaxColumns && (kTileK == kMaxTileK || 4 * kTileK == kMaxTileK));
  using Memory = SkinnyGemmMemory<kTileK>;
  using Weights = Vec8<Operand>[kChunks][kTiles];

  Source source;
  PackedLinear layer;
  Storage* out;
  const Storage* residual;
  int rows;
  float eps;

  // More rows than one MMA takes are halved between two CTAs. With more CTAs, a stage would not fit on the card at
  // once.
  int ctas() const { return layer.out / kColumns * (rows > kRowsPerMma ? 2 : 1); }

  // A CTA's block of columns, and its rows.
  struct Work {
    int column_block, first, end;
  };

  __device__ __forceinline__ Work work_of(int cta) const {
    const int groups = unsigned(layer.out) / kColumns;
    const int half = ceil_div(unsigned(rows), 2 * kRowsPerMma) * kRowsPerMma;
    return cta < groups ? Work{cta, 0, min(half, rows)} : Work{cta - groups, half, rows};
  }

  // The first of the two outputs in a row that this thread finishes.
  __device__ __forceinline__ static int column_of(int column_block) {
    return permuted_in_group(column_block * kColumns + threadIdx.x % kPairs * 2);
  }

  __device__ __forceinline__ void mark_pending(int cta) const {
    const Work work = work_of(cta);
#pragma unroll 1
    for (int row = work.first + threadIdx.x / kPairs; row < work.end; row += kCtaThreads / kPairs) {
      ptx::store_relaxed(out + row * layer.out + column_of(work.column_block), kPending);
    }
  }

  // `wait_for_input()` returns once the activations can be fetched. `almost_done()` is called when little is left to
  // do.
  template <class WaitForInput, class AlmostDone>
  __device__ __forceinline__ void run(Memory& memory, int cta, WaitForInput wait_for_input,
                                      AlmostDone almost_done) const {
    const auto [column_block, first, end] = work_of(cta);
    const Operand* own = layer.weight() + size_t(column_block) * kColumns * layer.in;
    Weights weights;
    load(weights, own, 0);
    if (layer.in > kTileK && threadIdx.x == 0) ptx::prefetch_to_l2(own, kColumns * layer.in * sizeof(Operand));
    const int column = column_of(column_block);
    const int row = threadIdx.x / kPairs;
    const float2 bias = *reinterpret_cast<const float2*>(layer.bias() + column);
    const float2 column_sums = kNorm ? *reinterpret_cast<const float2*>(layer.column_sums() + column) : float2{};
    wait_for_input();

    const int rows_per_fetch = layer.in > kTileK ? kRowsPerMma : ActivationTile<kTileK>::kRows;
#pragma unroll 1
    for (int top = first; top < end; top += kRowsPerMma) {
      const int count = min(kRowsPerMma, end - top);
      const int at = (top + row) * layer.out + column;
      const int slot = (top - first) & (rows_per_fetch - 1);
      uint32_t residual_pair = 0;
      if (!kNorm && row < count) ptx::load_relaxed(residual_pair, residual + at);
#pragma unroll 1
      for (int left = 0; left < layer.in; left += kTileK) {
        const int k_count = min(kTileK, layer.in - left);
        if (layer.in > kTileK && (top > first || left)) load(weights, own, left);
        if (slot == 0) source.fetch(memory.activations, top, min(rows_per_fetch, end - top), layer.in, left, k_count);
        ptx::cp_async_commit();
        ptx::cp_async_wait_and_sync<0>();
        if (top + count == end && left + k_count == layer.in) almost_done();
        const int mma_row = threadIdx.x % kWarp / 4;  // the row whose activations this lane gives the MMA
        const int mma_k_count = mma_row < count ? k_count : 0;
        multiply(memory, weights, memory.activations.rows[slot + mma_row], mma_k_count, left == 0);
        __syncthreads();
      }
      if (row >= kRowsPerMma) continue;  // whole warps
      float2 result = {};
#pragma unroll
      for (const auto& acc : memory.acc) {
        result.x += acc[threadIdx.x].x;
        result.y += acc[threadIdx.x].y;
      }
      if constexpr (kNorm) {
        Moments moments = memory.moments[row][threadIdx.x % 4];
        moments.add(memory.moments[row][4 + threadIdx.x % 4]);
        const RowNorm norm = RowNorm::from_lanes<4>(moments, layer.in, eps);
        result.x = norm.apply(result.x, column_sums.x, bias.x);
        result.y = norm.apply(result.y, column_sums.y, bias.y);
        if constexpr (kEpilogue == Epilogue::kNormGelu) result = {gelu(result.x), gelu(result.y)};
      } else {
        if (kEpilogue == Epilogue::kPendingResidual && residual_pair == kPending) {
          poll_until([&] {
            ptx::load_relaxed(residual_pair, residual + at);
            return residual_pair != kPending;
          });
        }
        const float2 residuals = unpack_pair<Storage>(residual_pair);
        result = {result.x + bias.x + residuals.x, result.y + bias.y + residuals.y};
      }
      if (row < count) ptx::store_relaxed(out + at, settled(pack_pair<Storage>(result.x, result.y)));
    }
  }

 private:
  // Where this lane's eight values of its warp's i-th chunk lie within a K tile.
  __device__ __forceinline__ static int offset(int i) {
    return (i * kCtaWarps + threadIdx.x / kWarp) * kChunkK + threadIdx.x % 4 * 8;
  }

  __device__ __forceinline__ void load(Weights& weights, const Operand* own, int left) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Operand* weight_row = own + (8 * tile + threadIdx.x % kWarp / 4) * layer.in + left;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        weights[i][tile] = ptx::load_streaming_if(left + offset(i) < layer.in, weight_row + offset(i));
      }
    }
  }

  // Writes this warp's accumulators and moments to shared memory or, after the first K tile, adds them there.
  __device__ __forceinline__ static void multiply(Memory& memory, const Weights& weights, const Operand* x_row,
                                                  int k_count, bool first) {
    const int warp = threadIdx.x / kWarp;
    const int row = threadIdx.x % kWarp / 4;
    float acc[kTiles][2] = {}, unused[kTiles][2] = {};  // `unused` is the MMA's lower eight rows
    Moments moments = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 words = offset(i) < k_count ? *reinterpret_cast<const uint4*>(x_row + offset(i)) : uint4{};
      const Vec8<Operand> x = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma_sync<Operand>(acc[tile], unused[tile], {x.words[k], 0, x.words[k + 1], 0}, weights[i][tile].words[k],
                                 weights[i][tile].words[k + 1]);
        }
      }
      if constexpr (kNorm) {
        float values[8];
        x.unpack(values);
        moments.add(values);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float2& kept = memory.acc[warp][row * kPairs + 4 * tile + threadIdx.x % 4];
      kept = first ? float2{acc[tile][0], acc[tile][1]} : float2{kept.x + acc[tile][0], kept.y + acc[tile][1]};
    }
    if constexpr (kNorm) {
      moments = moments.across_lanes<4>();
      if (threadIdx.x % 4) return;
      if (!first) moments.add(memory.moments[row][warp]);
      memory.moments[row][warp] = moments;
    }
  }
};

}  // namespace gpt2::fused::decode
