// Attention in the manner of FlashAttention-2, for sm_80 and up: the scores never leave registers.
//
// A CTA owns 64 or 128 queries of one head and walks the keys 64 at a time. Each of its four warps owns whole rows, 16
// or 32, so the softmax needs no other warp, and P is rounded straight into the left operand of P · V. Q is read from
// shared memory for every tile, since keeping it in registers makes 32 rows spill on some cards. Heads are padded with
// zeros to 64 or 128, and a CTA takes at most 80 KB.
//
// K and V are double-buffered. The one barrier per tile of keys says that this tile has arrived and that every warp has
// left the other buffer, which the next tile's copy then fills during the arithmetic.
#pragma once

#include "../common/portable/attention.cuh"
#include "tiles.cuh"

namespace gpt2::sm80 {

template <class In, int kHeadDim, int kQueries, int kKeys, int kWarps>
union AttentionShared {
  struct {
    SwizzledTile<In, kQueries, kHeadDim> q;
    SwizzledTile<In, kKeys, kHeadDim> k[2], v[2];
  } tiles;
  typename Accumulator<kQueries / kWarps, kHeadDim>::Staging staging[kWarps];
};

// Without the second launch bound, ptxas spills to make room for a third CTA that shared memory would not admit.
template <class In, class Out, int kHeadDim, int kQueries, int kKeys, int kWarps, bool kVarlen>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    mma_attention(const AttentionParams<In, Out> params, const int group, const AttentionMetadata metadata) {
  constexpr int kThreads = kWarps * kWarp;
  constexpr int kRows = kQueries / kWarps;
  using Scores = Accumulator<kRows, kKeys>;
  using Output = Accumulator<kRows, kHeadDim>;
  auto& shared = shared_as<AttentionShared<In, kHeadDim, kQueries, kKeys, kWarps>>();
  const QueryTile<kQueries, In, Out, kVarlen> tile(params, group, metadata);
  const int warp = threadIdx.x / kWarp;
  const int top = warp * kRows;
  const auto copy_keys = [&](int first, int buffer) {
    copy_tile<kThreads>(shared.tiles.k[buffer], tile.k.down(first));
    copy_tile<kThreads>(shared.tiles.v[buffer], tile.v.down(first));
    ptx::cp_async_commit();
  };

  ptx::pdl_wait();
  copy_tile<kThreads>(shared.tiles.q, tile.q);
  copy_keys(0, 0);
  ptx::cp_async_wait_and_sync<0>();

  Output out;
  OnlineSoftmax<kQuad, 1, kVarlen> softmax[Output::kLaneRows];
#pragma unroll 1
  for (int first = 0, buffer = 0; first < tile.k.rows; first += kKeys) {
    if (first + kKeys < tile.k.rows) copy_keys(first + kKeys, buffer ^ 1);
    if (first <= tile.last_key(top + kRows - 1)) {  // else the mask hides all of these keys from this warp
      Scores scores;
#pragma unroll
      for (int d = 0; d < Output::kAcross; ++d) {
        ptx::MmaOperand q[Scores::kDown];
#pragma unroll
        for (int m = 0; m < Scores::kDown; ++m) q[m] = shared.tiles.q.left_operand(top + m * kMmaTile, d * kMmaTile);
#pragma unroll
        for (int n = 0; n < Scores::kAcross; ++n) {
          const ptx::MmaOperand k = shared.tiles.k[buffer].right_operand_transposed(n * kMmaTile, d * kMmaTile);
#pragma unroll
          for (int m = 0; m < Scores::kDown; ++m) scores.template add<In>(m, n, q[m], k);
        }
      }
      if (first + kKeys - 1 > tile.last_key(top)) {
#pragma unroll
        for (int i = 0; i < Scores::kLaneRows; ++i) {
          const int last = tile.last_key(top + Scores::row(i)) - first;
#pragma unroll
          for (int j = 0; j < Scores::kLaneColumns; ++j) {
            if (Scores::column(j) > last) scores.acc[i][j] = -INFINITY;
          }
        }
      }
#pragma unroll
      for (int i = 0; i < Scores::kLaneRows; ++i) softmax[i].update(scores.acc[i], out.acc[i], params.scale);
#pragma unroll
      for (int n = 0; n < Scores::kAcross; ++n) {
        ptx::MmaOperand p[Scores::kDown];
#pragma unroll
        for (int m = 0; m < Scores::kDown; ++m) p[m] = scores.template left_operand<In>(m, n);
#pragma unroll
        for (int d = 0; d < Output::kAcross; ++d) {
          const ptx::MmaOperand v = shared.tiles.v[buffer].right_operand(n * kMmaTile, d * kMmaTile);
#pragma unroll
          for (int m = 0; m < Output::kDown; ++m) out.template add<In>(m, d, p[m], v);
        }
      }
    }
    ptx::cp_async_wait_and_sync<0>();  // after the last tile, this frees the memory that the staging reuses
    buffer ^= 1;
  }

  ptx::pdl_launch_dependents();
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) softmax[i].normalise(out.acc[i]);
  out.for_each_row_block(shared.staging[warp], [&](auto& vecs, auto coord_of) {
#pragma unroll
    for (int i = 0; i < Output::kVecs; ++i) tile.write({top + coord_of(i).row, coord_of(i).column}, vecs[i]);
  });
}

template <int kHeadDim, int kQueries, int kKeys = 64, int kWarps = 4, bool kVarlen = false, class In, class Out>
cudaError_t attend_with(const AttentionParams<In, Out>& params, cudaStream_t stream,
                        const AttentionMetadata& metadata = {}) {
  static_assert(kQueries % kWarps == 0, "The warps must divide block_m.");
  if (!params.valid(kHeadDim) || bool(metadata) != kVarlen) return cudaErrorInvalidValue;
  const Launch how = {unsigned(params.tile_count(kQueries)), kWarps * kWarp, stream};
  if (how.grid.x == 0) return cudaSuccess;
  constexpr int kBytes = sizeof(AttentionShared<In, kHeadDim, kQueries, kKeys, kWarps>);
  return launch<mma_attention<In, Out, kHeadDim, kQueries, kKeys, kWarps, kVarlen>, kBytes>(
      how, params, params.group(metadata), metadata);
}

// 32 rows per warp use each fragment of K and V twice, but halve the number of CTAs, and at head size 128 they do not
// fit in registers.
template <class In, class Out>
cudaError_t attend(const AttentionParams<In, Out>& params, cudaStream_t stream) {
  constexpr int kCtasPerSm = 2;
  if (params.head_dim > 64) return attend_with<128, 64>(params, stream);
  const bool fills_card = params.seq > 64 && params.tile_count(128) >= kCtasPerSm * sm_count();
  return fills_card ? attend_with<64, 128>(params, stream) : attend_with<64, 64>(params, stream);
}

// With padding or a cache. Apart from `attend`, so that a file which has no use for these kernels compiles none.
template <class In, class Out>
cudaError_t attend_varlen(const AttentionParams<In, Out>& params, cudaStream_t stream,
                          const AttentionMetadata& metadata) {
  return params.head_dim > 64 ? attend_with<128, 64, 64, 4, true>(params, stream, metadata)
                              : attend_with<64, 64, 64, 4, true>(params, stream, metadata);
}

}  // namespace gpt2::sm80
