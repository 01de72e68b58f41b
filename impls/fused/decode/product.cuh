// One CTA's share of a linear layer for a few rows: kColumns outputs, with their weights waiting in registers.
//
// The warps deal out the depth in chunks of 32, and add their sums through shared memory. A lane holds eight
// neighbouring weights of a chunk where mma.sync expects two pairs in each of two steps. A sum ignores order, so that
// is right as long as it takes the same eight activations.
#pragma once

#include "../../cuda/common/portable/copy.cuh"
#include "../../cuda_mma/instructions.cuh"
#include "../folded_norm.cuh"
#include "gate.cuh"

namespace gpt2::hopper::decode {

constexpr int kRowsAtOnce = 8, kChunk = 32, kDeepest = 3072, kWidest = 32;

// A pass's activations, kDepth a row. Neighbouring rows fall into different banks.
template <int kDepth>
struct Staged {
  static constexpr int kRows = kRowsAtOnce * (kDeepest / kDepth), kOctets = kDepth / 8;
  Operand rows[kRows][kDepth + kChunk];
};

template <int kDepth>
struct ProductMemory {
  float2 sums[kCtaWarps][kRowsAtOnce * kWidest / 2];
  Moments moments[kRowsAtOnce][kCtaWarps];
  Staged<kDepth> activations;
};

// Reads what is needed once, or gives zeros. `volatile` keeps the load ahead of any wait that follows.
__device__ __forceinline__ Octet<Operand> stream_if(bool wanted, const Operand* from) {
  Octet<Operand> octet = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(octet.words[0]), "+r"(octet.words[1]), "+r"(octet.words[2]), "+r"(octet.words[3])
               : "r"(int(wanted)), "l"(from));
  return octet;
}

// A hint, so it may run before the memory is ready. Both the address and the size are multiples of 16 bytes.
__device__ __forceinline__ void prefetch_to_l2(const void* from, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// Activations that lie ready in global memory.
struct Rows {
  const Operand* data;

  // Starts to copy `count` rows of a matrix that is `width` wide, `depth` columns from `left` on.
  template <class Staged>
  __device__ __forceinline__ void fetch(Staged& to, int top, int count, int width, int left, int depth) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * Staged::kOctets; i += kCtaThreads) {
      const int row = i / Staged::kOctets, column = i % Staged::kOctets * 8;
      if (column < depth) portable::copy_chunk(&to.rows[row][column], data + (top + row) * width + left + column, true);
    }
  }
};

enum class Ending { kNorm, kNormGelu, kResidual };

// A pass holds kChunks chunks a warp. GPT-2's own width takes one pass; wider models reload theirs from L2.
template <int kColumns, int kChunks, Ending kEnding, class Source = Rows>
struct Product {
  static constexpr int kTiles = kColumns / 8, kPairs = kColumns / 2, kDepth = kCtaWarps * kChunks * kChunk;
  static constexpr bool kNorm = kEnding != Ending::kResidual;
  static_assert(kColumns <= kWidest && (kDepth == kDeepest || 4 * kDepth == kDeepest));
  using Memory = ProductMemory<kDepth>;
  using Weights = Octet<Operand>[kChunks][kTiles];

  Source source;
  Packed layer;
  Storage* out;
  const Storage* residual;
  int rows;
  float eps;

  int ctas() const { return layer.out / kColumns; }

  // `ready()` returns once the activations are.
  template <class Ready>
  __device__ __forceinline__ void run(Memory& memory, int cta, Ready ready) const {
    const Operand* own = layer.weight() + size_t(cta) * kColumns * layer.in;
    Weights weights;
    load(weights, own, 0);
    if (layer.in > kDepth && threadIdx.x == 0) prefetch_to_l2(own, kColumns * layer.in * sizeof(Operand));
    const int packed = cta * kColumns + threadIdx.x % kPairs * 2;  // the two outputs that this thread finishes
    const int column = packed / kGroup * kGroup + shuffled(packed % kGroup), line = threadIdx.x / kPairs;
    const float2 bias = *reinterpret_cast<const float2*>(layer.bias() + column);
    const float2 column_sums = kNorm ? *reinterpret_cast<const float2*>(layer.column_sums() + column) : float2{};
    ready();

    const int together = layer.in > kDepth ? kRowsAtOnce : Staged<kDepth>::kRows;  // rows fetched in one trip to L2
#pragma unroll 1
    for (int top = 0; top < rows; top += kRowsAtOnce) {
      const int count = min(kRowsAtOnce, rows - top), at = (top + line) * layer.out + column;
      const int slot = top & (together - 1);
      const uint32_t added = !kNorm && line < count ? *reinterpret_cast<const uint32_t*>(residual + at) : 0;
#pragma unroll 1
      for (int left = 0; left < layer.in; left += kDepth) {
        const int depth = min(kDepth, layer.in - left);
        if (slot == 0) source.fetch(memory.activations, top, min(together, rows - top), layer.in, left, depth);
        portable::commit_copies();
        if (layer.in > kDepth && (top || left)) load(weights, own, left);
        portable::await_copies<0>();
        multiply(memory, weights, slot, count, depth, left == 0);
        __syncthreads();
      }
      if (line >= kRowsAtOnce) continue;  // whole warps
      float2 sum = {};
#pragma unroll
      for (const auto& sums : memory.sums) sum.x += sums[threadIdx.x].x, sum.y += sums[threadIdx.x].y;
      if constexpr (kNorm) {
        Moments moments = memory.moments[line][threadIdx.x % 4];
        moments.add(memory.moments[line][4 + threadIdx.x % 4]);
        const RowScale scale = RowScale::from_quad(moments, layer.in, eps);
        sum.x = fmaf(fmaf(-scale.mean, column_sums.x, sum.x), scale.inverse, bias.x);
        sum.y = fmaf(fmaf(-scale.mean, column_sums.y, sum.y), scale.inverse, bias.y);
        if constexpr (kEnding == Ending::kNormGelu) sum = {gelu(sum.x), gelu(sum.y)};
      } else {
        const float2 stream = unpack_pair<Storage>(added);
        sum = {sum.x + bias.x + stream.x, sum.y + bias.y + stream.y};
      }
      if (line < count) *reinterpret_cast<uint32_t*>(out + at) = pack_pair<Storage>(sum.x, sum.y);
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
      for (int i = 0; i < kChunks; ++i) weights[i][tile] = stream_if(left + offset(i) < layer.in, row + offset(i));
    }
  }

  // Leaves this warp's sums and moments in shared memory, where after the first pass it adds to them.
  __device__ __forceinline__ static void multiply(Memory& memory, const Weights& weights, int slot, int count,
                                                  int depth, bool first) {
    const int warp = threadIdx.x / kWarp, line = threadIdx.x % kWarp / 4;
    float sums[kTiles][2] = {}, unused[kTiles][2] = {};  // the instruction's lower eight rows
    Moments moments = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Operand* from = &memory.activations.rows[slot + line][offset(i)];
      const auto x =
          line < count && offset(i) < depth ? *reinterpret_cast<const Octet<Operand>*>(from) : Octet<Operand>{};
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          portable::mma::multiply_add<Operand>(sums[tile], unused[tile], {x.words[k], 0, x.words[k + 1], 0},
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

}  // namespace gpt2::hopper::decode
