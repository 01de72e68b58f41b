// Flash attention in exact fp32 on the CUDA cores, for every card: the scores never reach global memory.
//
// A CTA of 128 threads owns 64 queries of one head, and walks the keys 64 at a time, or 32 at head size 128. Smaller
// heads are padded with zeros. On sm_75 the tiles are halved to fit 64 KB. Eight lanes of one warp share a row, so the
// softmax needs no other warp, and P passes through shared memory only to reach the row's other lanes.
//
// K and V have one buffer each and alternate: V is copied during Q · Kᵀ, and the next K during P · V. Each of the two
// barriers per tile says that one has arrived and that every thread has left the other.
#pragma once

#include "../common/portable/attention.cuh"
#include "tiles.cuh"

namespace gpt2::simt {

template <int kHeadDim, int kQueries, int kKeys>
struct AttentionShared {
  PaddedTile<kQueries, kHeadDim> q;
  PaddedTile<kKeys, kHeadDim> k, v;
  PaddedTile<kQueries, kKeys> p;
};

// A thread takes every eighth key, so the lanes of a row read neighbouring rows of K, which lie on different banks.
__device__ __forceinline__ int own_key(int j) { return j * kThreadsAcross + thread_column(); }

template <class Queries, class Keys, int kOwnRows, int kOwnKeys>
__device__ __forceinline__ void add_scores(float (&scores)[kOwnRows][kOwnKeys], const Queries& q, const Keys& k) {
#pragma unroll 4
  for (int first = 0; first < Queries::kColumns; first += kVec) {
    float queries[kOwnRows][kVec];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) load(&q.at[i * kThreadsDown + thread_row()][first], queries[i]);
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      float key[kVec];
      load(&k.at[own_key(j)][first], key);
#pragma unroll
      for (int d = 0; d < kVec; ++d) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) scores[i][j] = fmaf(queries[i][d], key[d], scores[i][j]);
      }
    }
  }
}

// Without the second launch bound, ptxas spills to make room for CTAs that shared memory would not admit.
template <int kHeadDim, int kQueries, int kKeys, bool kVarlen>
__global__ void __launch_bounds__(kCtaThreads, 1)
    fp32_attention(const AttentionParams<float, float> params, const int group, const AttentionMetadata metadata) {
  using Output = Accumulator<kQueries, kHeadDim>;
  constexpr int kOwnKeys = kKeys / kThreadsAcross;
  static_assert(kKeys % kThreadsAcross == 0, "block_n must be a multiple of 8.");
  auto& shared = shared_as<AttentionShared<kHeadDim, kQueries, kKeys>>();
  const QueryTile<kQueries, float, float, kVarlen> tile(params, group, metadata);

  ptx::pdl_wait();
  copy_tile<kCtaThreads>(shared.q, tile.q);
  copy_tile<kCtaThreads>(shared.k, tile.k);
  ptx::cp_async_commit();

  Output out;
  OnlineSoftmax<kThreadsAcross, kAcrossSpacing, kVarlen> softmax[Output::kOwnRows];
#pragma unroll 1
  for (int first = 0; first < tile.k.rows; first += kKeys) {
    ptx::cp_async_wait_and_sync<0>();
    copy_tile<kCtaThreads>(shared.v, tile.v.down(first));
    ptx::cp_async_commit();
    float scores[Output::kOwnRows][kOwnKeys] = {};
    add_scores(scores, shared.q, shared.k);
#pragma unroll
    for (int i = 0; i < Output::kOwnRows; ++i) {
      const int last = tile.last_key(Output::row(i)) - first;
#pragma unroll
      for (int j = 0; j < kOwnKeys; ++j) {
        if (own_key(j) > last) scores[i][j] = -INFINITY;
      }
      softmax[i].update(scores[i], out.acc[i], params.scale);
#pragma unroll
      for (int j = 0; j < kOwnKeys; ++j) shared.p.at[Output::row(i)][own_key(j)] = scores[i][j];
    }

    ptx::cp_async_wait_and_sync<0>();
    if (first + kKeys < tile.k.rows) copy_tile<kCtaThreads>(shared.k, tile.k.down(first + kKeys));
    ptx::cp_async_commit();
    out.add(shared.p, shared.v);
  }

  if constexpr (kVarlen) {  // with no valid key, the loop has not waited for the first ones
    ptx::cp_async_wait_and_sync<0>();
  }
  ptx::pdl_launch_dependents();
#pragma unroll
  for (int i = 0; i < Output::kOwnRows; ++i) {
    softmax[i].normalise(out.acc[i]);
#pragma unroll
    for (int j = 0; j < Output::kOwnColumns; j += kVec) {
      float vec[kVec];
      out.get_vec(i, j, vec);
      tile.write({Output::row(i), Output::column(j)}, vec);
    }
  }
}

template <int kHeadDim, int kQueries, int kKeys, bool kVarlen = false>
cudaError_t attend_with(const AttentionParams<float, float>& params, cudaStream_t stream,
                        const AttentionMetadata& metadata = {}) {
  if (!params.valid(kHeadDim) || bool(metadata) != kVarlen) return cudaErrorInvalidValue;
  const Launch how = {unsigned(params.tile_count(kQueries)), kCtaThreads, stream};
  if (how.grid.x == 0) return cudaSuccess;
  constexpr int kBytes = sizeof(AttentionShared<kHeadDim, kQueries, kKeys>);
  return launch<fp32_attention<kHeadDim, kQueries, kKeys, kVarlen>, kBytes>(how, params, params.group(metadata),
                                                                            metadata);
}

// A template, so that a file which never calls it compiles none of its kernels.
template <bool kVarlen = false, class T>
cudaError_t attend(const AttentionParams<T, T>& params, cudaStream_t stream, const AttentionMetadata& metadata = {}) {
  constexpr int kTargets[] = {__CUDA_ARCH_LIST__};      // in rising order
  constexpr int kBlock = kTargets[0] >= 800 ? 64 : 32;  // older cards give a CTA 64 KB
  return params.head_dim > 64 ? attend_with<128, kBlock, 32, kVarlen>(params, stream, metadata)
                              : attend_with<64, 64, kBlock, kVarlen>(params, stream, metadata);
}

}  // namespace gpt2::simt
