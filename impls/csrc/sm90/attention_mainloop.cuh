// One tile of flash attention at head size 64: 64 queries a warpgroup, against blocks of 128 keys.
//
// A ring stage holds one block's keys, then its values. Blocks run from the last to the first, so only a warpgroup's
// first can need a mask. At this head size the exponentials take as long as the products, so the two overlap: one
// warpgroup's softmax runs while the tensor cores work for the other.
#pragma once

#include "../common/pipeline.cuh"
#include "cta.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

namespace gpt2::sm90 {

constexpr int kHeadDim = 64, kKeyBlock = 128;
constexpr int kQueryBytes = kMmaRows * kSlabRowBytes, kKeyBytes = kKeyBlock * kSlabRowBytes;

struct QueryTile {
  int batch, head, row;
};

struct Heads {
  CUtensorMap q, k, v;
  Operand* out;
  int batch, seq, heads;
  bool causal;
  float scale;  // times log2(e)

  __device__ __forceinline__ int last_block(QueryTile tile) const {
    return unsigned(causal ? tile.row : seq - 1) / kKeyBlock;
  }
};

// In a cluster of two, one CTA fetches the keys for both and the other the values.
template <int kPeers, class Ring>
__device__ __forceinline__ void load_keys(Ring& ring, typename Ring::Cursor& at, const Heads& heads, QueryTile tile,
                                          int peer) {
#pragma unroll 1
  for (int row = heads.last_block(tile) * kKeyBlock; row >= 0; row -= kKeyBlock, at.advance()) {
    ptx::Barrier& landed = ring.acquire(at, 2 * kKeyBytes);
    if (peer == 0) ptx::load_head_box<kPeers>(ring.address(at), landed, heads.k, tile.batch, tile.head, row);
    if (peer == kPeers - 1)
      ptx::load_head_box<kPeers>(ring.address(at) + kKeyBytes, landed, heads.v, tile.batch, tile.head, row);
  }
}

// Two warpgroups on the same keys take turns at the softmax. Left alone they fall into step, and then the tensor cores
// idle while both compete for the same units.
struct SoftmaxTurns {
  static constexpr int kBoth = kConsumers * kWarpgroup;

  __device__ __forceinline__ static int consumer() { return threadIdx.x / kWarpgroup - 1; }
  __device__ __forceinline__ static void take() { ptx::named_sync(kSoftmaxTurn0 + consumer(), kBoth); }
  __device__ __forceinline__ static void pass() { ptx::named_arrive(kSoftmaxTurn1 - consumer(), kBoth); }
};

// One warpgroup's 64 queries.
struct Attender {
  float sums[kHeadDim / 2] = {};
  Softmax softmax;

  __device__ __forceinline__ static int row_of(QueryTile tile, int line) {
    return tile.row + threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * line;
  }

  // Takes in key blocks `block`, `block - kStride` and so on down, which lie kStride stages apart from `at` on.
  template <int kStride, int kPeers, class Ring>
  __device__ __forceinline__ void attend(Ring& ring, typename Ring::Cursor at, uint32_t queries, const Heads& heads,
                                         QueryTile tile, int block) {
    float scores[kKeyBlock / 2];
    uint32_t weights[kKeyBlock / 4];
    const auto start_scores = [&](uint32_t keys) {
      mma_begin();
      mma<false>(scores, Descriptor(queries), Descriptor(keys));
#pragma unroll
      for (int k = kStepAlongRow; k < kSlabRowBytes; k += kStepAlongRow)
        mma(scores, Descriptor(queries, k), Descriptor(keys, k));
      mma_commit();
    };
    const auto start_sums = [&](uint32_t keys) {
      mma_begin();
#pragma unroll
      for (int step = 0; step < kKeyBlock / kMmaDepth; ++step) {
        mma_from_registers(sums, &weights[4 * step], Descriptor(keys, kKeyBytes + step * kStepDownRows));
      }
      mma_commit();
    };
    const auto weigh = [&] {
      if constexpr (kStride == 1) SoftmaxTurns::take(), ptx::fence_operand(scores);
      softmax.weigh(scores, heads.scale, weights);
      ptx::fence_operand(weights), ptx::fence_operand(softmax.added);
      // The wait returns at once, but its branch stops ptxas from passing the turn before the exponentials.
      if constexpr (kStride == 1) ring.await(at), SoftmaxTurns::pass();
    };

    ring.await(at);
    start_scores(ring.address(at));
    mma_wait<0>();
    ptx::fence_operand(scores);
    const int first_key = block * kKeyBlock;
    if (first_key + kKeyBlock > (heads.causal ? tile.row : heads.seq)) {
      const auto visible = [&](int line) { return (heads.causal ? row_of(tile, line) + 1 : heads.seq) - first_key; };
      mask(scores, {visible(0), visible(1)});
    }
    softmax.start(scores, heads.scale);
    weigh();
    softmax.accept();
    ptx::fence_operand(sums);

#pragma unroll 1
    for (block -= kStride; block >= 0; block -= kStride) {
      const auto previous = at;
#pragma unroll
      for (int i = 0; i < kStride; ++i) at.advance();
      ring.await(at);
      start_scores(ring.address(at));
      start_sums(ring.address(previous));
      mma_wait<0>();
      ptx::fence_operand(scores), ptx::fence_operand(sums), ptx::fence_operand(weights);
      ring.template release<kPeers>(previous);
      weigh();
      if (__builtin_expect(softmax.overflowed(), 0)) {
        ptx::fence_operand(scores);
        softmax.raise(scores, heads.scale, sums);
        softmax.weigh(scores, heads.scale, weights);
      }
      softmax.accept();
      ptx::fence_operand(sums), ptx::fence_operand(weights);
    }
    start_sums(ring.address(at));
    mma_wait<0>();
    ptx::fence_operand(sums), ptx::fence_operand(weights);
    ring.template release<kPeers>(at);
  }

  __device__ __forceinline__ void store(const Heads& heads, QueryTile tile) const {
    const int quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float inverse = __fdividef(1, lane_sum<4>(softmax.total[line]));
      const int row = row_of(tile, line);
      Operand* out = heads.out + ((int64_t(tile.batch) * heads.seq + row) * heads.heads + tile.head) * kHeadDim;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Octet<Operand> octet;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = 16 * half + 4 * j + 2 * line;
          octet.words[j] = pack_pair<Operand>(sums[i] * inverse, sums[i + 1] * inverse);
        }
        transpose_in_quad(octet.words);
        if (row < heads.seq) reinterpret_cast<Octet<Operand>*>(out)[4 * half + quad_lane] = octet;
      }
    }
  }

  // Word j of lane l becomes word l of lane j, which leaves each lane with eight neighbouring columns.
  __device__ __forceinline__ static void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = threadIdx.x & bit;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if (low & bit) continue;
        const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
        words[low] = upper ? received : words[low], words[low + bit] = upper ? words[low + bit] : received;
      }
    }
  }
};

}  // namespace gpt2::sm90
