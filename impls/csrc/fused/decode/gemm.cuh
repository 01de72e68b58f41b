// One CTA's share of a linear layer for a few rows: kColumns outputs, with their weights waiting in registers.
//
// The warps deal out the depth in chunks of 32, and add their sums through shared memory. A lane holds eight
// neighbouring weights of a chunk where mma.sync expects two pairs in each of two steps. A sum ignores order, so that
// is right as long as it takes the same eight activations.
#pragma once

#include "../../common/epilogue_math.cuh"
#include "../../common/portable/copy.cuh"
#include "../../ptx/mma.cuh"
#include "../../sm90/pack.cuh"
#include "stage_barrier.cuh"

namespace gpt2::fused::decode {

constexpr int kRowsAtOnce = 8, kChunk = 32, kDeepest = 3072, kWidest = 32;

// A pass's activations, kDepth a row. Neighbouring rows fall into different banks.
template <int kDepth>
struct Staged {
  static constexpr int kRows = kRowsAtOnce * (kDeepest / kDepth), kOctets = kDepth / 8;
  static constexpr int kCopiers = kOctets / 3;  // threads that share a row
  Operand rows[kRows][kDepth + kChunk];
};

template <int kDepth>
struct ProductMemory {
  float2 sums[kCtaWarps][kRowsAtOnce * kWidest / 2];
  Moments moments[kRowsAtOnce][kCtaWarps];
  Staged<kDepth> activations;
};

// Activations in global memory.
struct Rows {
  const Operand* data;

  // Starts to copy `count` rows of a matrix that is `width` wide, `depth` columns from `left` on.
  template <class Staged>
  __device__ __forceinline__ void fetch(Staged& to, int top, int count, int width, int left, int depth) const {
#pragma unroll 1
    for (int row = threadIdx.x / Staged::kCopiers; row < count; row += kCtaThreads / Staged::kCopiers) {
      const Operand* from = data + (top + row) * width + left;
#pragma unroll
      for (int skipped = 0; skipped < Staged::kOctets; skipped += Staged::kCopiers) {
        const int column = (skipped + threadIdx.x % Staged::kCopiers) * 8;
        if (column < depth) ptx::copy_chunk(&to.rows[row][column], from + column, true);
      }
    }
  }
};

enum class Ending { kNorm, kNormGelu, kResidual, kMarkedResidual };  // kNorm alone reads no marked activations

// A pass holds kChunks chunks a warp. GPT-2's own width takes one pass; wider models reload theirs from L2.
template <int kColumns, int kChunks, Ending kEnding, class Source = Rows>
struct Product {
  static constexpr int kTiles = kColumns / 8, kPairs = kColumns / 2, kDepth = kCtaWarps * kChunks * kChunk;
  static constexpr bool kNorm = kEnding == Ending::kNorm || kEnding == Ending::kNormGelu;
  static_assert(kColumns <= kWidest && (kDepth == kDeepest || 4 * kDepth == kDeepest));
  using Memory = ProductMemory<kDepth>;
  using Weights = Octet<Operand>[kChunks][kTiles];

  Source source;
  Packed layer;
  Storage* out;
  const Storage* residual;
  int rows;
  float eps;

  // Rows that take several passes are halved between two CTAs. With more, a stage would not fit on the card at once.
  int ctas() const { return layer.out / kColumns * (rows > kRowsAtOnce ? 2 : 1); }

  // A CTA's place among the groups of columns, and its rows.
  struct Share {
    int across, first, end;
  };

  __device__ __forceinline__ Share share_of(int cta) const {
    const int groups = unsigned(layer.out) / kColumns, half = ceil_div(unsigned(rows), 2 * kRowsAtOnce) * kRowsAtOnce;
    return cta < groups ? Share{cta, 0, min(half, rows)} : Share{cta - groups, half, rows};
  }

  // The first of the two outputs in a row that this thread finishes.
  __device__ __forceinline__ static int column_of(int across) {
    const int packed = across * kColumns + threadIdx.x % kPairs * 2;
    return packed / sm90::kGroup * sm90::kGroup + sm90::shuffled(packed % sm90::kGroup);
  }

  __device__ __forceinline__ void mark(int cta) const {
    const Share share = share_of(cta);
#pragma unroll 1
    for (int row = share.first + threadIdx.x / kPairs; row < share.end; row += kCtaThreads / kPairs)
      ptx::store_relaxed(out + row * layer.out + column_of(share.across), kPending);
  }

  // `ready()` returns once the activations can be fetched. `near()` is called when little is left to do.
  template <class Ready, class Near>
  __device__ __forceinline__ void run(Memory& memory, int cta, Ready ready, Near near) const {
    const auto [across, first, end] = share_of(cta);
    const Operand* own = layer.weight() + size_t(across) * kColumns * layer.in;
    Weights weights;
    load(weights, own, 0);
    if (layer.in > kDepth && threadIdx.x == 0) ptx::prefetch_to_l2(own, kColumns * layer.in * sizeof(Operand));
    const int column = column_of(across), line = threadIdx.x / kPairs;
    const float2 bias = *reinterpret_cast<const float2*>(layer.bias() + column);
    const float2 column_sums = kNorm ? *reinterpret_cast<const float2*>(layer.column_sums() + column) : float2{};
    ready();

    const int together = layer.in > kDepth ? kRowsAtOnce : Staged<kDepth>::kRows;  // rows fetched in one trip to L2
#pragma unroll 1
    for (int top = first; top < end; top += kRowsAtOnce) {
      const int count = min(kRowsAtOnce, end - top), at = (top + line) * layer.out + column;
      const int slot = (top - first) & (together - 1);
      uint32_t added = 0;
      if (!kNorm && line < count) ptx::load_relaxed(added, residual + at);
#pragma unroll 1
      for (int left = 0; left < layer.in; left += kDepth) {
        const int depth = min(kDepth, layer.in - left);
        if (slot == 0) source.fetch(memory.activations, top, min(together, end - top), layer.in, left, depth);
        ptx::commit_copies();
        if (layer.in > kDepth && (top > first || left)) load(weights, own, left);
        ptx::await_copies<0>();
        if (top + count == end && left + depth == layer.in) near();
        const int fed = threadIdx.x % kWarp / 4;  // the row that this lane feeds in
        const int fed_depth = fed < count ? depth : 0;
        Operand* const row = memory.activations.rows[slot + fed];
        if constexpr (kEnding != Ending::kNorm) complete(row, source.data + (top + fed) * layer.in + left, fed_depth);
        multiply(memory, weights, row, fed_depth, left == 0);
        __syncthreads();
      }
      if (line >= kRowsAtOnce) continue;  // whole warps
      float2 sum = {};
#pragma unroll
      for (const auto& sums : memory.sums) sum.x += sums[threadIdx.x].x, sum.y += sums[threadIdx.x].y;
      if constexpr (kNorm) {
        Moments moments = memory.moments[line][threadIdx.x % 4];
        moments.add(memory.moments[line][4 + threadIdx.x % 4]);
        const RowScale scale = RowScale::from_lanes<4>(moments, layer.in, eps);
        sum.x = scale.apply(sum.x, column_sums.x, bias.x);
        sum.y = scale.apply(sum.y, column_sums.y, bias.y);
        if constexpr (kEnding == Ending::kNormGelu) sum = {gelu(sum.x), gelu(sum.y)};
      } else {
        if (kEnding == Ending::kMarkedResidual && added == kPending)
          poll_until([&] { return ptx::load_relaxed(added, residual + at), added != kPending; });
        const float2 stream = unpack_pair<Storage>(added);
        sum = {sum.x + bias.x + stream.x, sum.y + bias.y + stream.y};
      }
      if (line < count) ptx::store_relaxed(out + at, pack_pair<Storage>(sum.x, sum.y));
    }
  }

 private:
  // Where this lane's eight values of its warp's i-th chunk lie within a pass.
  __device__ __forceinline__ static int offset(int i) {
    return (i * kCtaWarps + threadIdx.x / kWarp) * kChunk + threadIdx.x % 4 * 8;
  }

  __device__ __forceinline__ void load(Weights& weights, const Operand* own, int left) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Operand* row = own + (8 * tile + threadIdx.x % kWarp / 4) * layer.in + left;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) weights[i][tile] = ptx::stream_if(left + offset(i) < layer.in, row + offset(i));
    }
  }

  // This lane's eight activations of its warp's i-th chunk, or zeros.
  __device__ __forceinline__ static uint4 staged(const Operand* row, int depth, int i) {
    return offset(i) < depth ? *reinterpret_cast<const uint4*>(row + offset(i)) : uint4{};
  }

  // Stages this lane's activations again, `from` the row in global memory, until none is pending.
  __device__ __forceinline__ static void complete(Operand* row, const Operand* from, int depth) {
    poll_until([&] {
      uint32_t highest = 0;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) highest = max(highest, highest_of(staged(row, depth, i)));
      if (highest != kPending) return true;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if (offset(i) < depth) ptx::copy_chunk(row + offset(i), from + offset(i), true);
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
      return false;
    });
    __syncwarp();
  }

  // Leaves this warp's sums and moments in shared memory, where after the first pass it adds to them.
  __device__ __forceinline__ static void multiply(Memory& memory, const Weights& weights, const Operand* row, int depth,
                                                  bool first) {
    const int warp = threadIdx.x / kWarp, line = threadIdx.x % kWarp / 4;
    float sums[kTiles][2] = {}, unused[kTiles][2] = {};  // the instruction's lower eight rows
    Moments moments = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 words = staged(row, depth, i);
      const Octet<Operand> x = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::multiply_add<Operand>(sums[tile], unused[tile], {x.words[k], 0, x.words[k + 1], 0},
                                     weights[i][tile].words[k], weights[i][tile].words[k + 1]);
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
      float2& kept = memory.sums[warp][line * kPairs + 4 * tile + threadIdx.x % 4];
      kept = first ? float2{sums[tile][0], sums[tile][1]} : float2{kept.x + sums[tile][0], kept.y + sums[tile][1]};
    }
    if constexpr (kNorm) {
      moments = moments.across_lanes<4>();
      if (threadIdx.x % 4) return;
      if (!first) moments.add(memory.moments[line][warp]);
      memory.moments[line][warp] = moments;
    }
  }
};

}  // namespace gpt2::fused::decode
