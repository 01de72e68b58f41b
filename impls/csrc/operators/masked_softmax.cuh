// The softmax of scaled scores, over the keys that a boolean mask and the causal rule leave. With none, zeros.
#pragma once

#include "args.h"
#include "rows.cuh"

namespace gpt2::operators {

template <bool kAligned, int kHeld>
__global__ void __launch_bounds__(kMaxThreads) masked_softmax(const SoftmaxArgs args, const RowThreads threads) {
  const unsigned seq = args.seq, heads = args.heads;
  const unsigned row = threads.row(), query = row % seq, head = row / seq % heads, batch = row / seq / heads;
  const int keys = batch < args.batch ? args.keys : 0;
  const int end = args.causal ? min(keys, int(query + 1 - seq) + keys) : keys;
  const int64_t first = row * args.keys;
  const uint8_t* mask =
      args.mask + batch * args.mask_strides[0] + head * args.mask_strides[1] + query * args.mask_strides[2];
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  Vec loaded[kHeld];
  uint64_t flags[kHeld];  // a byte for each element
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int key = threads.column(i);
    loaded[i] = load<kAligned>(end - key, args.scores + first + key);
    flags[i] = args.mask ? load<kAligned, uint64_t>(end - key, mask + key) : ~0ull;
  }
  float values[kHeld][kVecSize], largest = kEmptyMax, total = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    loaded[i].unpack(values[i]);
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) {
      const bool visible = j < end - threads.column(i) && uint8_t(flags[i] >> 8 * j);
      values[i][j] = visible ? values[i][j] * args.scale : -INFINITY;
      largest = fmaxf(largest, values[i][j]);
    }
  }
  largest = threads.max(largest);
#pragma unroll
  for (int i = 0; i < kHeld * kVecSize; ++i) {
    float& value = values[i / kVecSize][i % kVecSize];
    value = fast_exp2((value - largest) * kLog2e);
    total += value;
  }
  total = threads.sum(total);
  const float inverse = total == 0 ? 0 : 1 / total;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
#pragma unroll
    for (float& value : values[i]) value *= inverse;
    store<kAligned>(keys - threads.column(i), args.out + first + threads.column(i), Vec::pack(values[i]));
  }
}

template <bool kAligned>
cudaError_t run(const SoftmaxArgs& args) {
  const int64_t rows = args.batch * args.heads * args.seq;
  if (args.keys <= kVecs * kVecSize * kMaxThreads) {
    return RowThreads::of(rows, args.keys, kVecs).launch_on<masked_softmax<kAligned, kVecs>>(rows, args);
  }
  return RowThreads::of(rows, args.keys, 2 * kVecs).launch_on<masked_softmax<kAligned, 2 * kVecs>>(rows, args);
}

}  // namespace gpt2::operators
