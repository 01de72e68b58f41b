// total = x + residual, and out = its RMSNorm.
#pragma once

#include "args.h"
#include "rows.cuh"

namespace gpt2::operators {

template <bool kAligned, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads) add_rms_norm(const RmsNormArgs args, const RowThreads threads) {
  const int width = threads.row() < args.rows ? args.width : 0;
  const int64_t first = threads.row() * args.width;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  Vec held[kVecs], added[kVecs];
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const int column = threads.column(i);
    held[i] = load<kAligned>(width - column, args.x + first + column);
    if constexpr (kAdds) added[i] = load<kAligned>(width - column, args.residual + first + column);
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    float values[kVecSize], others[kVecSize];
    if constexpr (kAdds) {
      held[i].unpack(values);
      added[i].unpack(others);
#pragma unroll
      for (int j = 0; j < kVecSize; ++j) values[j] += others[j];
      held[i] = Vec::pack(values);
      store<kAligned>(width - threads.column(i), args.total + first + threads.column(i), held[i]);
    }
    held[i].unpack(values);
#pragma unroll
    for (float value : values) squares = fmaf(value, value, squares);
  }
  const float rstd = rsqrtf(threads.sum(squares) / args.width + args.eps);
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const int column = threads.column(i);
    float values[kVecSize], weights[kVecSize];
    held[i].unpack(values);
    load<kAligned>(width - column, args.weight + column).unpack(weights);
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) values[j] = values[j] * rstd * weights[j];
    store<kAligned>(width - column, args.out + first + column, Vec::pack(values));
  }
}

template <bool kAligned>
cudaError_t run(const RmsNormArgs& args) {
  const RowThreads threads = RowThreads::of(args.rows, args.width, kVecs);
  return args.residual ? threads.launch_on<add_rms_norm<kAligned, true>>(args.rows, args)
                       : threads.launch_on<add_rms_norm<kAligned, false>>(args.rows, args);
}

}  // namespace gpt2::operators
