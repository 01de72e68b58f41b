// Which keys a batch row attends to, and where they lie.
//
// A row's keys come in two runs: the earlier ones, and the queries' own. With a cache the own keys are read where qkv
// left them, so attention need not wait for the append. Without one, both runs lie in the same tensor.
#pragma once

#include "../../ptx/pdl.cuh"
#include "../../ptx/tma.cuh"
#include "../head_dim.cuh"
#include "../kv_group.cuh"
#include "args.h"

namespace gpt2 {

// What the device holds about a row.
struct RowCounts {
  int past, start, length;

  __device__ __forceinline__ bool operator!=(const RowCounts& other) const {
    return past != other.past || start != other.start || length != other.length;
  }
};

// Query i sits at position offset + i, and the valid keys are those from `first` up to `end`. All lie inside the
// tensors, whatever the counts were.
struct KeyRange {
  int offset, first, end;
  bool fits;  // the cache has room for the new tokens. If not, no key is valid

  __device__ __forceinline__ int earlier_end() const { return min(end, offset); }
  // The valid own keys, counted from the first query.
  __device__ __forceinline__ int own_first() const { return max(first - offset, 0); }
  __device__ __forceinline__ int own_end() const { return end - offset; }
};

__device__ __forceinline__ Operand* token_of(const HeadsView& view, int row, int head, int64_t token) {
  return const_cast<Operand*>(view.data) + row * view.batch_stride + head * view.head_stride + token * view.seq_stride;
}

struct KeySource {
  HeadsView earlier_k, earlier_v, own_k, own_v;
  const int32_t *past, *start, *length;
  int seq, capacity;

  static KeySource of(const CachedAttentionArgs& args) {
    const auto& [own, cache] = args;
    return {cache.past ? cache.k : own.k,
            cache.past ? cache.v : own.v,
            own.k,
            own.v,
            cache.past,
            own.start,
            own.length,
            int(own.seq),
            int(own.keys)};
  }

  // Before the PDL wait this is only a guess, since an earlier kernel may be writing the counts.
  __device__ __forceinline__ RowCounts counts(int row) const {
    RowCounts counts = {0, 0, capacity};
    ptx::load_word_if(past, counts.past, past + row);
    ptx::load_word_if(start, counts.start, start + row);
    ptx::load_word_if(length, counts.length, length + row);
    return counts;
  }

  __device__ __forceinline__ KeyRange range(RowCounts counts) const {
    const int limit = min(max(counts.length, 0), capacity);
    const int offset = past ? counts.past : max(limit - seq, 0);
    if (offset < 0 || offset > capacity - seq) return {0, 0, 0, false};
    const int end = min(limit, offset + seq);
    return {offset, min(max(counts.start, 0), end), end, true};
  }

  // Through L1, since every warp may ask for every row.
  __device__ __forceinline__ KeyRange range_after_wait(int row) const {
    ptx::pdl_wait();
    return cached_range(row);
  }

  __device__ __forceinline__ KeyRange cached_range(int row) const {
    const auto read = [&](const int32_t* counts, int otherwise) { return counts ? counts[row] : otherwise; };
    return range({read(past, 0), read(start, 0), read(length, capacity)});
  }

  // Where the first query's key lies in `own_k`.
  __device__ __forceinline__ int own_origin(KeyRange range) const { return past ? 0 : range.offset; }

  // Called by one thread, for `count` earlier keys from `top` on, and their values. Other layouts get no prefetch.
  __device__ __forceinline__ void prefetch(int row, int head, int top, int count) const {
    if (count <= 0 || earlier_k.seq_stride != kHeadDim || earlier_v.seq_stride != kHeadDim) return;
    ptx::prefetch_to_l2(token_of(earlier_k, row, head, top), count * kHeadDim * sizeof(Operand));
    ptx::prefetch_to_l2(token_of(earlier_v, row, head, top), count * kHeadDim * sizeof(Operand));
  }

  // Copies one KV head's new tokens from `top` up to `end` into the cache, if there is one with room. `thread` is one
  // of kThreads, each of which has kInFlight loads in flight.
  template <int kThreads, int kInFlight>
  __device__ __forceinline__ void append(int row, int head, KeyRange range, int top, int end, unsigned thread) const {
    constexpr int kLanes = 2 * kHeadDim / 8;  // of a token: half for its key, and half for its value
    constexpr int kTokens = kThreads / kLanes;
    static_assert(kThreads % kLanes == 0);
    if (!past || !range.fits) return;
    const bool is_value = thread % kLanes >= kLanes / 2;
    const HeadsView& source = is_value ? own_v : own_k;
    const HeadsView& cache = is_value ? earlier_v : earlier_k;
    const int token = top + thread / kLanes, feature = thread % (kLanes / 2) * 8;
    const Operand* from = token_of(source, row, head, token) + feature;
    Operand* to = token_of(cache, row, head, range.offset + token) + feature;
#pragma unroll 1
    for (int left = end - token; left > 0; left -= kInFlight * kTokens) {
      Vec8<Operand> vecs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, from += kTokens * source.seq_stride) {
        vecs[i] = ptx::load_streaming_if(i * kTokens < left, from);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, to += kTokens * cache.seq_stride) {
        ptx::store_if(i * kTokens < left, to, vecs[i].words);
      }
    }
  }
};

}  // namespace gpt2
