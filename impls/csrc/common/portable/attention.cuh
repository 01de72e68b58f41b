// What the simt and sm80 attention kernels share: the parameters, the order of tiles, the mask and the online softmax.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "../kv_group.cuh"
#include "../launch.cuh"
#include "copy.cuh"
#include "order.cuh"

namespace gpt2::portable {

template <class T>
struct HeadsTensor {
  const T* data;
  int64_t batch_stride, seq_stride, head_stride;
};

// Left padding and sequence lengths, as AttentionArgs describes them. Only a kernel's kVarlen variant reads this. It is
// an argument of its own, since a larger AttentionParams would change the machine code of the other variants.
struct AttentionMetadata {
  int keys;  // the size of k and v along the sequence, or zero with neither padding nor a cache
  const int32_t *start, *length;

  explicit operator bool() const { return keys; }
};

inline AttentionMetadata metadata_of(const AttentionArgs& a) {
  return a.start || a.length || a.keys > a.seq ? AttentionMetadata{int(a.keys), a.start, a.length}
                                               : AttentionMetadata{};
}

// `head_dim` is a multiple of 16 bytes. A kernel built for a larger one sees zeros in the rest.
template <class In, class Out>
struct AttentionParams {
  HeadsTensor<In> q, k, v;
  Out* out;  // dense (batch, seq, heads, head_dim)
  int batch, seq, heads, head_dim;
  bool causal;
  float scale;  // positive, since maxima are taken before scaling

  bool valid(int largest_head) const { return head_dim <= largest_head && head_dim % kPerChunk<In> == 0 && scale > 0; }
  int64_t tile_count(int queries) const { return int64_t(batch) * heads * ceil_div(seq, queries); }

  // How many heads to schedule together: equal groups, each with no more keys and values than L2 keeps.
  int group(const AttentionMetadata& metadata = {}) const {
    const int64_t all = int64_t(batch) * heads;
    const int64_t bytes = all / kKvGroup * std::max(seq, metadata.keys) * head_dim * 2 * sizeof(In);
    return ceil_div(all, ceil_div(bytes, std::max(device_attribute<cudaDevAttrL2CacheSize>() / 2, 1)));
  }
};

inline AttentionParams<Storage, Storage> attention_params_of(const AttentionArgs& a) {
  const auto of = [](const HeadsView& t) {
    return HeadsTensor<Storage>{t.data, t.batch_stride, t.seq_stride, t.head_stride};
  };
  return {of(a.q),    of(a.k),      of(a.v),         a.out,      int(a.batch),
          int(a.seq), int(a.heads), int(a.head_dim), !!a.causal, a.scale};
}

// This CTA's kQueries rows of one head. The last rows go first: under a causal mask they see the most keys, and the
// short tiles then fill the gaps at the end.
//
// With kVarlen, k and v begin at the first valid key. Invalid keys are then outside the views, and are never read. The
// views can be empty, and the diagonal negative.
template <int kQueries, class In, class Out, bool kVarlen = false>
struct QueryTile {
  MatrixView<In> q, k, v;  // k and v end at the last key that any row of the tile sees
  Out* out;
  int64_t out_stride;
  int diagonal;  // row r sees no key past diagonal + r

  __device__ __forceinline__ QueryTile(const AttentionParams<In, Out>& params, int group,
                                       const AttentionMetadata& metadata = {}) {
    const int tiles = ceil_div(params.seq, kQueries);
    const Coord cell = grouped_coord(blockIdx.x, params.batch * params.heads, tiles, group);
    const int batch = cell.row / params.heads;
    const int head = cell.row % params.heads;
    const int top = (tiles - 1 - cell.column) * kQueries;
    const auto view = [&](const HeadsTensor<In>& t, int head, int rows) {
      return MatrixView<In>{t.data + batch * t.batch_stride + head * t.head_stride, t.seq_stride, rows,
                            params.head_dim};
    };
    const int keys = params.causal ? min(top + kQueries, params.seq) : params.seq;
    q = view(params.q, head, params.seq).down(top);
    k = view(params.k, kv_head_of(head), keys);
    v = view(params.v, kv_head_of(head), keys);
    out_stride = params.heads * params.head_dim;
    out = params.out + (int64_t(batch) * params.seq + top) * out_stride + head * params.head_dim;
    diagonal = params.causal ? top : params.seq;
    if constexpr (kVarlen) {
      ptx::pdl_wait();  // the kernel before this one may be writing `start` and `length`
      const auto clamped = [&](const int32_t* counts, int otherwise) {
        return counts ? min(max(counts[batch], 0), metadata.keys) : otherwise;
      };
      const int start = clamped(metadata.start, 0);
      const int length = clamped(metadata.length, metadata.keys);
      // the last key that row 0 may see
      const int position = params.causal ? top + max(length - params.seq, 0) : length;
      k.rows = min(position + kQueries, length);
      v.rows = k.rows;
      k = k.down(start);
      v = v.down(start);
      diagonal = position - start;
    }
  }

  __device__ __forceinline__ int last_key(int row) const { return min(diagonal + row, k.rows - 1); }

  template <int kCount>
  __device__ __forceinline__ void write(Coord at, const float (&values)[kCount]) const {
    if (at.row < q.rows && at.column < q.columns) store(out + at.row * out_stride + at.column, values);
  }
};

// One row's online softmax, a tile of keys at a time. The row is spread over kLanes lanes that are kSpacing apart.
// Without kVarlen every row sees key 0, so row_max is finite from the first tile on. With it a row may see no key, so
// row_max starts finite, and that row's probabilities and result are zeros.
template <int kLanes, int kSpacing = 1, bool kVarlen = false>
struct OnlineSoftmax {
  float row_max = kVarlen ? -FLT_MAX : -INFINITY;  // of the scaled scores, times log2(e)
  float row_sum = 0;                               // over this lane's keys

  // Turns `scores` into unnormalised probabilities relative to the new maximum, and rescales `out` to match.
  template <int kKeys, int kColumns>
  __device__ __forceinline__ void update(float (&scores)[kKeys], float (&out)[kColumns], float scale) {
    const float to_log2 = scale * kLog2e;
    float new_max = scores[0];
#pragma unroll
    for (int i = 1; i < kKeys; ++i) new_max = fmaxf(new_max, scores[i]);
    new_max = fmaxf(row_max, across_row(new_max, [](float a, float b) { return fmaxf(a, b); }) * to_log2);
    const float correction = fast_exp2(row_max - new_max);
    row_max = new_max;
    row_sum *= correction;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) out[i] *= correction;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], to_log2, -row_max));
      row_sum += scores[i];
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void normalise(float (&out)[kColumns]) const {
    const float total = across_row(row_sum, [](float a, float b) { return a + b; });
    const float inverse = kVarlen && total == 0 ? 0 : __fdividef(1, total);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) out[i] *= inverse;
  }

  template <class Combine>
  __device__ __forceinline__ static float across_row(float value, Combine combine) {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, step * kSpacing));
    }
    return value;
  }
};

}  // namespace gpt2::portable
