// How one-token attention divides a batch's keys, in the manner of stream-K.
//
// The rows' keys are laid end to end in steps, and each team of warps gets an equal share of those, whatever the rows'
// lengths. So a long row is split among many teams, and one team may take many short rows. A team leaves a partial
// result for each row that it touches, in slot team + row: the two only ever grow along the way, so no slot is taken
// twice.
#pragma once

#include "../common/few_rows/decode_mainloop.cuh"
#include "pages.cuh"

namespace gpt2::paged {

// A step in FP8 has twice the keys, and so keeps as many bytes in flight.
constexpr int kSubsteps = kIsFp8 ? 2 : 1, kStepKeys = kSubsteps * kDecodeKeys;

// A whole warp works it out together. Under kFromL2 it does not trust L1, as before a PDL wait.
template <bool kFromL2>
struct Schedule {
  const KeySource& source;
  const int batch;
  int share;  // in steps

  __device__ __forceinline__ Schedule(const KeySource& source, int batch, int teams) : source(source), batch(batch) {
    share = ceil_div(steps_before(batch), teams);
  }

  __device__ __forceinline__ KeyRange range(int row) const {
    return kFromL2 ? source.range(source.counts(row)) : source.cached_range(row);
  }

  // A row without keys takes one too, which gives it a result.
  __device__ __forceinline__ static int steps_in(KeyRange keys) {
    return max(ceil_div(keys.end - keys.first, kStepKeys), 1);
  }

  __device__ __forceinline__ int steps_before(int end_row) const {
    int steps = 0;
    for (int row = threadIdx.x % kWarp; row < end_row; row += kWarp) steps += steps_in(range(row));
    return __reduce_add_sync(kAllLanes, steps);
  }

  struct Place {
    int row, step;  // within that row. Past the last step, `row` is `batch` or more
  };

  __device__ __forceinline__ Place find(int step) const {
    const int lane = threadIdx.x % kWarp;
    for (int top = 0; top < batch; top += kWarp) {
      const int own = top + lane < batch ? steps_in(range(top + lane)) : 0;
      int through = own;  // an inclusive scan
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, distance);
        if (lane >= distance) through += earlier;
      }
      if (const int found = __ffs(__ballot_sync(kAllLanes, step < through)) - 1; found >= 0) {
        return {top + found, step - __shfl_sync(kAllLanes, through - own, found)};
      }
      step -= __shfl_sync(kAllLanes, through, kWarp - 1);
    }
    return {batch, 0};
  }
};

}  // namespace gpt2::paged
