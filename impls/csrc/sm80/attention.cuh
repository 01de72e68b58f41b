// Attention in the manner of FlashAttention-2, for sm_80 and up: the scores never leave registers.
//
// A CTA owns 64 or 128 queries of one head and walks the keys 64 at a time. Each of its four warps owns whole rows, 16
// or 32, so the softmax needs no other warp, and its weights are rounded straight into the left operand of P · V.
// Q is read from shared memory for every tile, since keeping it in registers makes 32 rows spill on some cards. Heads
// are padded with zeros to 64 or 128, and a CTA takes at most 80 KB.
//
// K and V are double-buffered. The one barrier per tile of keys says that this tile has landed and that every warp has
// left the other buffer, which the next tile's copy then fills behind the arithmetic.
#pragma once

#include "../common/portable/attention.cuh"
#include "tiles.cuh"

namespace gpt2::sm80 {

template <class In, int kHead, int kQueries, int kKeys, int kWarps>
union AttentionShared {
  struct {
    SwizzledTile<In, kQueries, kHead> q;
    SwizzledTile<In, kKeys, kHead> k[2], v[2];
  } tiles;
  typename Accumulator<kQueries / kWarps, kHead>::Staging staging[kWarps];
};

// Without the second bound, ptxas spills to make room for a third CTA that shared memory would not admit.
template <class In, class Out, int kHead, int kQueries, int kKeys, int kWarps, bool kBounded>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    mma_attention(const Attention<In, Out> problem, const int band, const Bounds bounds) {
  constexpr int kThreads = kWarps * kWarp, kRows = kQueries / kWarps;
  using Scores = Accumulator<kRows, kKeys>;
  using Output = Accumulator<kRows, kHead>;
  auto& shared = dynamic_shared<AttentionShared<In, kHead, kQueries, kKeys, kWarps>>();
  const QueryTile<kQueries, In, Out, kBounded> tile(problem, band, bounds);
  const int warp = threadIdx.x / kWarp, top = warp * kRows;
  const auto copy_keys = [&](int first, int buffer) {
    copy_tile<kThreads>(shared.tiles.k[buffer], tile.k.down(first));
    copy_tile<kThreads>(shared.tiles.v[buffer], tile.v.down(first));
    ptx::commit_copies();
  };

  ptx::await_inputs();
  copy_tile<kThreads>(shared.tiles.q, tile.q);
  copy_keys(0, 0);
  ptx::await_copies<0>();

  Output out;
  OnlineSoftmax<kQuad, 1, kBounded> softmax[Output::kLaneRows];
#pragma unroll 1
  for (int first = 0, buffer = 0; first < tile.k.rows; first += kKeys, buffer ^= 1) {
    if (first + kKeys < tile.k.rows) copy_keys(first + kKeys, buffer ^ 1);
    if (first <= tile.last_key(top + kRows - 1)) {  // else the mask hides all of these keys from this warp
      Scores scores;
#pragma unroll
      for (int d = 0; d < Output::kAcross; ++d) {
        ptx::Fragment q[Scores::kDown];
#pragma unroll
        for (int m = 0; m < Scores::kDown; ++m) q[m] = shared.tiles.q.left_operand(top + m * kSide, d * kSide);
#pragma unroll
        for (int n = 0; n < Scores::kAcross; ++n) {
          const ptx::Fragment k = shared.tiles.k[buffer].right_operand_transposed(n * kSide, d * kSide);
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
            if (Scores::column(j) > last) scores.sums[i][j] = -INFINITY;
          }
        }
      }
#pragma unroll
      for (int i = 0; i < Scores::kLaneRows; ++i) softmax[i].absorb(scores.sums[i], out.sums[i], problem.scale);
#pragma unroll
      for (int n = 0; n < Scores::kAcross; ++n) {
        ptx::Fragment weights[Scores::kDown];
#pragma unroll
        for (int m = 0; m < Scores::kDown; ++m) weights[m] = scores.template left_operand<In>(m, n);
#pragma unroll
        for (int d = 0; d < Output::kAcross; ++d) {
          const ptx::Fragment v = shared.tiles.v[buffer].right_operand(n * kSide, d * kSide);
#pragma unroll
          for (int m = 0; m < Output::kDown; ++m) out.template add<In>(m, d, weights[m], v);
        }
      }
    }
    ptx::await_copies<0>();  // after the last tile, this frees the memory that the staging lies over
  }

  ptx::release_dependents();
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) softmax[i].normalise(out.sums[i]);
  out.for_each_strip(shared.staging[warp], [&](auto& runs, auto place) {
#pragma unroll
    for (int i = 0; i < Output::kRuns; ++i) tile.write({top + place(i).row, place(i).column}, runs[i]);
  });
}

template <int kHead, int kQueries, int kKeys = 64, int kWarps = 4, bool kBounded = false, class In, class Out>
cudaError_t attend_with(const Attention<In, Out>& problem, cudaStream_t stream, const Bounds& bounds = {}) {
  static_assert(kQueries % kWarps == 0, "The warps must divide block_m.");
  if (!problem.valid(kHead) || bool(bounds) != kBounded) return cudaErrorInvalidValue;
  const Launch how = {unsigned(problem.tile_count(kQueries)), kWarps * kWarp, stream};
  if (how.grid.x == 0) return cudaSuccess;
  constexpr int kBytes = sizeof(AttentionShared<In, kHead, kQueries, kKeys, kWarps>);
  return launch<mma_attention<In, Out, kHead, kQueries, kKeys, kWarps, kBounded>, kBytes>(how, problem,
                                                                                          problem.band(bounds), bounds);
}

// 32 rows per warp use each fragment of K and V twice, but halve the number of CTAs, and at head size 128 they do not
// fit in registers.
template <class In, class Out>
cudaError_t attend(const Attention<In, Out>& problem, cudaStream_t stream) {
  constexpr int kCtasPerSm = 2;
  if (problem.head_dim > 64) return attend_with<128, 64>(problem, stream);
  const bool fills_card = problem.seq > 64 && problem.tile_count(128) >= kCtasPerSm * sm_count();
  return fills_card ? attend_with<64, 128>(problem, stream) : attend_with<64, 64>(problem, stream);
}

// With padding or a cache. Apart from `attend`, so that a file which has no use for these kernels compiles none.
template <class In, class Out>
cudaError_t attend_within(const Attention<In, Out>& problem, cudaStream_t stream, const Bounds& bounds) {
  return problem.head_dim > 64 ? attend_with<128, 64, 64, 4, true>(problem, stream, bounds)
                               : attend_with<64, 64, 64, 4, true>(problem, stream, bounds);
}

}  // namespace gpt2::sm80
