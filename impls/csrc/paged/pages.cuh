// A paged cache on the device: its table, its pools and their format. A library is built for 16 bits or for FP8.
#pragma once

#include "../common/attention/key_range.cuh"
#include "args.h"

namespace gpt2::paged {

#if GPT2_KV_FP8
using Cached = Fp8;
#else
using Cached = Operand;
#endif
constexpr bool kIsFp8 = std::is_same_v<Cached, Fp8>;

// Codes 2 index and the next as a pair of fp16 values, which hold them exactly.
__device__ __forceinline__ uint32_t widened_pair(const Vec8<Fp8>& codes, int index) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(codes.words[index / 2] >> 16 * (index % 2))));
  return pair;
}

struct Pool {
  Cached* data;
  int64_t page_stride, slot_stride, head_stride;
  KvScale given_scale;

  static Pool of(const HeadsView& view, KvScale scale) {
    return {reinterpret_cast<Cached*>(const_cast<Storage*>(view.data)), view.batch_stride, view.seq_stride,
            view.head_stride, scale};
  }

  __device__ __forceinline__ Cached* head(int kv_head) const { return data + kv_head * head_stride; }
  __device__ __forceinline__ int64_t offset(unsigned page, unsigned slot) const {
    return page * page_stride + slot * slot_stride;
  }

  // After pdl_wait.
  __device__ __forceinline__ float scale() const {
    return !kIsFp8 ? 1 : given_scale.on_device ? *given_scale.on_device : given_scale.value;
  }
};

struct Pages {
  Pool k, v;
  const int32_t* table;
  int64_t table_stride;
  unsigned count;
  int shift;  // log2 of the page size

  static Pages of(const PagedAttentionArgs& args) {
    return {Pool::of(args.attention.k, args.k_scale),
            Pool::of(args.attention.v, args.v_scale),
            args.pages,
            args.pages_stride,
            unsigned(args.page_count),
            __builtin_ctzll(args.page_size)};
  }

  __device__ __forceinline__ const int32_t* of_row(int row) const { return table + row * table_stride; }
  __device__ __forceinline__ unsigned slot_of(int position) const { return position & ((1 << shift) - 1); }
  __device__ __forceinline__ bool has(unsigned page) const { return page < count; }
};

// A row's counts, with no tensors of keys.
inline KeySource key_counts(const AppendingPagedArgs& args) {
  const AttentionArgs& own = args.paged.attention;
  return {{}, {}, {}, {}, args.past, own.start, own.length, int(own.seq), int(own.keys)};
}

}  // namespace gpt2::paged
