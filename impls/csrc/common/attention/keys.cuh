// The keys of the persistent attention, in blocks of 128: which ones a tile of queries takes, where TMA finds them, and
// what is masked. The main loop is the same for every kind. It asks `Keys::blocks` for a tile's blocks, and takes those
// from `last` down to 0.
//
// A `Layout` says how an architecture's consumers share a block:
//   kWarpStride        the queries from one warp's to the next's
//   kBlockThreads      how many threads feed one product with its values
//   values_cleared()   called by each of those, after it has zeroed its share of invalid values
#pragma once

#include "../tensor_map.cuh"
#include "key_range.cuh"
#include "softmax.cuh"

namespace gpt2 {

constexpr int kKeyBlock = 128;
// In shared memory a block of keys or values is one box for each slice of the head, and so are 128 queries.
constexpr int kSliceBytes = kKeyBlock * kBoxRowBytes;
constexpr int kKeyBytes = kHeadSlices * kSliceBytes;

__host__ __device__ constexpr int feature_offset(int feature) {
  return feature / kSliceDim * kSliceBytes + feature % kSliceDim * sizeof(Operand);
}

struct QueryTile {
  int batch, head, row;

  // One of the two queries that a consumer's thread has.
  template <class Layout>
  __device__ __forceinline__ int query(int index) const {
    return row + threadIdx.x % kWarpgroup / kWarp * Layout::kWarpStride + threadIdx.x % kWarp / 4 + 8 * index;
  }
};

struct AttentionParams {
  CUtensorMap q;
  LinearOperand* out;  // proj reads it
  int batch, seq, heads;
  bool causal;
  float scale;             // times log2(e)
  const float* out_scale;  // of FP8 codes

  // Of the queries' own keys.
  __device__ __forceinline__ int last_block(QueryTile tile) const {
    return unsigned(causal ? tile.row : seq - 1) / kKeyBlock;
  }
};

inline cudaError_t heads_map(CUtensorMap& map, const AttentionArgs& args, const HeadsView& view, int heads,
                             int64_t tokens, cuuint32_t box_rows) {
  using Size = cuuint64_t;
  constexpr Size kBytes = sizeof(Operand);
  return encode_map(map, view.data, {kHeadDim, Size(tokens), Size(heads), Size(args.batch)},
                    {view.seq_stride * kBytes, view.head_stride * kBytes, view.batch_stride * kBytes},
                    {kSliceDim, box_rows, 1, 1});
}

// A block's rows of one head, through such a map.
template <int kMulticast = 1>
__device__ __forceinline__ void load_head(uint32_t to, ptx::Mbarrier& full, const CUtensorMap& map, int batch, int head,
                                          int row) {
#pragma unroll
  for (int slice = 0; slice < kHeadSlices; ++slice) {
    ptx::tma_load<kMulticast>(to + slice * kSliceBytes, full, map, {slice * kSliceDim, row, head, batch});
  }
}

struct KvMaps {
  CUtensorMap k, v;

  cudaError_t describe(const AttentionArgs& args, const HeadsView& keys, const HeadsView& values, int64_t tokens) {
    GPT2_TRY(heads_map(k, args, keys, kv_head_of(args.heads), tokens, kKeyBlock));
    return heads_map(v, args, values, kv_head_of(args.heads), tokens, kKeyBlock);
  }

  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_tensor_map(k);
    ptx::prefetch_tensor_map(v);
  }
};

struct BlockPlace {
  const KvMaps& maps;
  int row;
};

// The queries' own keys and no others, all valid. Only a warpgroup's first block can need a mask.
struct AllKeys {
  using Args = AttentionArgs;
  static constexpr bool kMayHaveCache = false, kProducerLoads = true;
  KvMaps maps;

  static const AttentionArgs& attention_of(const Args& args) { return args; }
  cudaError_t describe(const Args& args) { return maps.describe(args, args.k, args.v, args.seq); }
  __device__ __forceinline__ void prefetch_maps() const { maps.prefetch(); }

  struct Blocks {
    static constexpr bool kMayBeEmpty = false;
    int last;

    template <class Layout, int kCount>
    __device__ __forceinline__ void mask_first(float (&scores)[kCount], const AttentionParams& params, QueryTile tile,
                                               int block, uint32_t) const {
      const int first_key = block * kKeyBlock;
      if (first_key + kKeyBlock <= (params.causal ? tile.row : params.seq)) return;
      const auto visible = [&](int row) {
        return (params.causal ? tile.query<Layout>(row) + 1 : params.seq) - first_key;
      };
      mask(scores, {visible(0), visible(1)});
    }

    template <class Layout, int kCount>
    __device__ __forceinline__ void mask_later(float (&)[kCount], int, uint32_t) const {}

    __device__ __forceinline__ float inverse_of(float row_sum) const { return __fdividef(1, row_sum); }
  };

  __device__ __forceinline__ Blocks blocks(const AttentionParams& params, QueryTile tile) const {
    return {params.last_block(tile)};
  }

  __device__ __forceinline__ BlockPlace place(const Blocks&, int block) const { return {maps, block * kKeyBlock}; }
};

// With padding, a query offset or a dense cache. Blocks without a valid key are skipped. The own keys' blocks are
// aligned with the tiles of queries, so the causal mask stays within one. The earlier keys' blocks come before those,
// and are aligned with position 0, as pages are.
struct BoundedKeys {
  using Args = CachedAttentionArgs;
  static constexpr bool kMayHaveCache = true, kProducerLoads = true;
  KvMaps earlier, own;
  KeySource source;

  static const AttentionArgs& attention_of(const Args& args) { return args.attention; }

  cudaError_t describe(const Args& args) {
    source = KeySource::of(args);
    GPT2_TRY(earlier.describe(args.attention, source.earlier_k, source.earlier_v, source.capacity));
    return own.describe(args.attention, source.own_k, source.own_v, source.past ? source.seq : source.capacity);
  }

  __device__ __forceinline__ void prefetch_maps() const {
    own.prefetch();
    earlier.prefetch();
  }

  struct Blocks {
    static constexpr bool kMayBeEmpty = true;  // a query can see no key
    KeyRange range;
    int earlier_blocks, last;

    // A block's first key, counted within its run, and which of its keys are valid.
    struct Extent {
      int top, first, end;
    };

    __device__ __forceinline__ bool is_own(int block) const { return block >= earlier_blocks; }

    __device__ __forceinline__ Extent extent(int block) const {
      const int first = is_own(block) ? range.own_first() : range.first;
      const int end = is_own(block) ? range.own_end() : range.earlier_end();
      const int top = (unsigned(first) / kKeyBlock + block - (is_own(block) ? earlier_blocks : 0)) * kKeyBlock;
      return {top, first - top, end - top};
    }

    // A query that sees no key of its first block sees none at all. `values` is the block's in shared memory.
    template <class Layout, int kCount>
    __device__ __forceinline__ void mask_first(float (&scores)[kCount], const AttentionParams& params, QueryTile tile,
                                               int block, uint32_t values) const {
      mask_later<Layout>(scores, block, values);
      const int top = extent(block).top;
      if (params.causal && is_own(block) && top + kKeyBlock > tile.row) {
        mask(scores, {tile.query<Layout>(0) + 1 - top, tile.query<Layout>(1) + 1 - top});
      }
    }

    template <class Layout, int kCount>
    __device__ __forceinline__ void mask_later(float (&scores)[kCount], int block, uint32_t values) const {
      const Extent valid = extent(block);
      if (__builtin_expect(valid.first <= 0 && valid.end >= kKeyBlock, 1)) return;
      mask_outside(scores, valid.first, valid.end);
      clear_values<Layout>(values, valid);
    }

    __device__ __forceinline__ float inverse_of(float row_sum) const {
      return !range.fits ? NAN : row_sum == 0 ? 0 : __fdividef(1, row_sum);
    }

   private:
    // An invalid value may be NaN, which a p of zero would not hide.
    template <class Layout>
    __device__ __forceinline__ static void clear_values(uint32_t values, Extent valid) {
      constexpr int kVecBytes = sizeof(float4), kVecsPerRow = kBoxRowBytes / kVecBytes;
#pragma unroll
      for (int i = 0; i < kKeyBlock * kVecsPerRow / Layout::kBlockThreads; ++i) {
        const int vec = i * Layout::kBlockThreads + threadIdx.x % Layout::kBlockThreads;
        const int key = vec / kVecsPerRow;
#pragma unroll
        for (int slice = 0; slice < kKeyBytes; slice += kSliceBytes) {
          if (key < valid.first || key >= valid.end) ptx::store_shared(values + slice + vec * kVecBytes, float4{});
        }
      }
      ptx::fence_proxy_async_shared();
      Layout::values_cleared();
    }
  };

  // The same for all 128 queries that share the tile's blocks.
  __device__ __forceinline__ Blocks blocks(const AttentionParams& params, QueryTile tile) const {
    const KeyRange range = source.range_after_wait(tile.batch);
    const auto blocks_over = [](int first, int end) {
      return first < end ? int(unsigned(end - 1) / kKeyBlock - unsigned(first) / kKeyBlock) + 1 : 0;
    };
    const int earlier_blocks = blocks_over(range.first, range.earlier_end());
    const int own_end = min(range.own_end(), (params.last_block(tile) + 1) * kKeyBlock);
    return {range, earlier_blocks, earlier_blocks + blocks_over(range.own_first(), own_end) - 1};
  }

  __device__ __forceinline__ BlockPlace place(const Blocks& blocks, int block) const {
    const int top = blocks.extent(block).top;
    return {blocks.is_own(block) ? own : earlier, blocks.is_own(block) ? source.own_origin(blocks.range) + top : top};
  }

  // The latest keys of one KV head, before the PDL wait. Each CTA of a cluster takes a share.
  __device__ __forceinline__ void prefetch_cache(int row, int head, int rank) const {
    constexpr int kShare = 512;
    const KeyRange guess = source.range(source.counts(row));
    const int end = guess.earlier_end() - rank * kShare;
    const int top = max(guess.first, end - kShare);
    source.prefetch(row, head, top, end - top);
  }

  // Called by the spare warps. A KV head is appended with the first of its query heads.
  template <int kSpareThreads>
  __device__ __forceinline__ void append(QueryTile tile, int tokens, int thread) const {
    if (tile.head % kKvGroup) return;
    source.append<kSpareThreads, 3>(tile.batch, kv_head_of(tile.head), source.range_after_wait(tile.batch), tile.row,
                                    min(tile.row + tokens, source.seq), thread);
  }
};

}  // namespace gpt2
