// Writes the new tokens' keys and values into their pages. A CTA takes a few tokens of one row.
//
// A row does not fit if its tokens pass the end of its table, or if one of their pages lies outside the pool. It writes
// nothing then, and its `checked_past` is negative, for which attention gives NaN.
#pragma once

#include "../common/launch.cuh"
#include "pages.cuh"

namespace gpt2::paged {

constexpr int kAppendThreads = 256, kAppendTokens = 8;

static __global__ void __launch_bounds__(kAppendThreads)
    append_to_pages(const __grid_constant__ AppendingPagedArgs args, const __grid_constant__ Pages pages,
                    int32_t* checked_past) {
  const int seq = args.paged.attention.seq, ctas_per_row = ceil_div(seq, kAppendTokens);
  const int row = blockIdx.x / ctas_per_row, top = blockIdx.x % ctas_per_row * kAppendTokens;
  const int32_t* table = pages.of_row(row);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const int past = args.past[row];
  bool fits = past >= 0 && past <= args.paged.attention.keys - seq;
  for (int entry = (past >> pages.shift) + threadIdx.x; fits && entry <= (past + seq - 1) >> pages.shift;
       entry += kAppendThreads) {
    fits = pages.has(table[entry]);
  }
  fits = __syncthreads_and(fits);
  if (top == 0 && threadIdx.x == 0) checked_past[row] = fits ? past : -1;
  if (!fits) return;

  constexpr unsigned kHeadVecs = kHeadDim / 8;
  const unsigned kv_heads = args.paged.kv_heads;
  for (unsigned i = threadIdx.x; i < min(seq - top, kAppendTokens) * kv_heads * 2 * kHeadVecs; i += kAppendThreads) {
    const bool is_value = i / kHeadVecs % 2;
    const int feature = i % kHeadVecs * 8, head = i / kHeadVecs / 2 % kv_heads,
              token = top + i / kHeadVecs / 2 / kv_heads;
    const Pool& pool = is_value ? pages.v : pages.k;
    const Operand* from = token_of(is_value ? args.new_v : args.new_k, row, head, token) + feature;
    Cached* to = pool.head(head) + pool.offset(table[(past + token) >> pages.shift], pages.slot_of(past + token));
    float values[8];
    reinterpret_cast<const Vec8<Operand>*>(from)->unpack(values);
    const float scale = pool.scale();
#pragma unroll
    for (float& value : values) value /= scale;
    *reinterpret_cast<Vec8<Cached>*>(to + feature) = Vec8<Cached>::pack(values);
  }
}

inline cudaError_t launch_append(const AppendingPagedArgs& args, int32_t* checked_past) {
  const AttentionArgs& own = args.paged.attention;
  const unsigned ctas = own.batch * ceil_div(own.seq, kAppendTokens);
  return launch<append_to_pages>({ctas, kAppendThreads, own.call.stream}, args, Pages::of(args.paged), checked_past);
}

}  // namespace gpt2::paged
