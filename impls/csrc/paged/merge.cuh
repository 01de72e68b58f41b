// The second kernel of one-token attention. It merges each row's partial results by their maxima and sums, in a fixed
// order.
#pragma once

#include "decode_params.cuh"

namespace gpt2::paged {

constexpr int kMergeWarps = 8, kMergeCtasPerSm = 4;

// A lane's features of one head, merged over some of a row's slots.
struct MergedShares {
  float row_max = kEmptyMax, row_sum = 0;
  float2 acc[kHeadSlices] = {};

  __device__ __forceinline__ void add(const MergedShares& other) {
    const float new_max = fmaxf(row_max, other.row_max);
    const float mine = fast_exp2(row_max - new_max), theirs = fast_exp2(other.row_max - new_max);
    row_max = new_max;
    row_sum = row_sum * mine + other.row_sum * theirs;
#pragma unroll
    for (int i = 0; i < kHeadSlices; ++i) {
      acc[i] = {acc[i].x * mine + other.acc[i].x * theirs, acc[i].y * mine + other.acc[i].y * theirs};
    }
  }

  __device__ __forceinline__ static MergedShares of_slot(const DecodeParams& params, int slot, int head,
                                                         unsigned lane) {
    const size_t at = size_t(slot) * params.heads + head;
    const float2 statistics = params.statistics[at];
    MergedShares share = {statistics.x, statistics.y};
#pragma unroll
    for (int i = 0; i < kHeadSlices; ++i) {
      share.acc[i] = reinterpret_cast<const float2*>(params.acc + at * kHeadDim + i * kSliceDim)[lane];
    }
    return share;
  }
};

// A CTA takes some heads of one row. Each has `sharers` warps, which take that row's slots in turn.
static __global__ void __launch_bounds__(kMergeWarps* kWarp, kMergeCtasPerSm)
    merge_shares(const __grid_constant__ DecodeParams params, int sharers) {
  constexpr int kInFlight = kHeadSlices > 1 ? 6 : 8;
  __shared__ alignas(MergedShares) float of_warps[kMergeWarps][kWarp][sizeof(MergedShares) / sizeof(float)];
  __shared__ int first_slot, last_slot, fits;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, row = blockIdx.x;
  const int head = (blockIdx.y * kMergeWarps + warp) / sharers, turn = warp % sharers;
  ptx::pdl_launch_dependents();
  if (warp == 0) {  // alone, since the whole grid reads the same lines of L2
    const Schedule<true> schedule(params.source, params.batch, params.teams);
    const KeyRange range = schedule.range(row);
    const int first_step = schedule.steps_before(row);
    if (lane == 0) {
      first_slot = row + first_step / schedule.share;
      last_slot = row + (first_step + schedule.steps_in(range) - 1) / schedule.share;
      fits = range.fits;
    }
  }
  __syncthreads();
  ptx::pdl_wait();
  const float v_scale = params.pages.v.scale();

  MergedShares all;
  for (int top = first_slot + turn; top <= last_slot && head < params.heads; top += kInFlight * sharers) {
    MergedShares shares[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int slot = top + i * sharers; slot <= last_slot)
        shares[i] = MergedShares::of_slot(params, slot, head, lane);
    }
#pragma unroll
    for (const MergedShares& share : shares) all.add(share);
  }
  const auto of_warp = [&](int index) -> auto& { return reinterpret_cast<MergedShares&>(of_warps[index][lane]); };
  of_warp(warp) = all;
  __syncthreads();
  if (turn || head >= params.heads) return;
#pragma unroll
  for (int other = 1; other < kMergeWarps; ++other) {
    if (other < sharers) all.add(of_warp(warp + other));
  }
  const float factor = !fits ? NAN : all.row_sum == 0 ? 0 : __fdividef(v_scale, all.row_sum);
#pragma unroll
  for (int i = 0; i < kHeadSlices; ++i) {
    ptx::store_word(params.out + (size_t(row) * params.heads + head) * kHeadDim + i * kSliceDim + 2 * lane,
                    pack_pair<Operand>(all.acc[i].x * factor, all.acc[i].y * factor));
  }
}

// Any row may have most of the slots, so a head gets as many warps as fit on the card at once.
inline cudaError_t launch_merge(const DecodeParams& params, cudaStream_t stream) {
  const int room = sm_count() * kMergeCtasPerSm * kMergeWarps / params.batch / params.heads;
  int sharers = kMergeWarps;
  while (sharers > std::max(room, 1)) sharers /= 2;
  const dim3 grid(params.batch, ceil_div(params.heads * sharers, kMergeWarps));
  return launch<merge_shares>({grid, kMergeWarps * kWarp, stream}, params, sharers);
}

}  // namespace gpt2::paged
