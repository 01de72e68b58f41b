// Attention of one token a row over pages, as two kernels. merge.cuh has the second.
//
// In the first, a team has a warp for each KV head, so that the whole of a page is read at about one time. A warp takes
// all that head's query heads through its team's share of the keys (schedule.cuh), with decode attention's step.
#pragma once

#include "merge.cuh"

namespace gpt2::paged {

// FP8 is multiplied in fp16, to which the hardware converts it.
using Multiplied = std::conditional_t<kIsFp8, __half, Operand>;

// The keys and values of a substep as the cache holds them, in the layout of KeyFragments.
struct CachedFragments {
  static constexpr int kSliceValues = KeyFragments::kSliceValues;
  Vec8<Cached> keys[kDecodeKeys / 8][kHeadParts] = {}, values[kHeadSlices * kSliceValues] = {};

  // Lane i gives the `page` of position top + i, or a negative one for a key that is not to be read.
  __device__ __forceinline__ void load(const Pages& pages, int kv_head, int top, int page, unsigned lane) {
    const Cached *key = pages.k.head(kv_head) + lane % 4 * 8, *value = pages.v.head(kv_head) + lane / 4 * 8;
#pragma unroll
    for (int i = 0; i < kDecodeKeys / 8; ++i) {
      const int index = 8 * i + lane / 4, own = __shfl_sync(kAllLanes, page, index);
      const Cached* from = key + pages.k.offset(own, pages.slot_of(top + index));
#pragma unroll
      for (int part = 0; part < kHeadParts; ++part)
        ptx::load_evict_first_if(own >= 0, keys[i][part], from + part * kQuadFeatures);
    }
#pragma unroll
    for (int i = 0; i < kSliceValues; ++i) {
      const int index = i / 2 * 8 + lane % 4 * 2 + i % 2, own = __shfl_sync(kAllLanes, page, index);
      const Cached* from = value + pages.v.offset(own, pages.slot_of(top + index));
#pragma unroll
      for (int slice = 0; slice < kHeadSlices; ++slice) {
        ptx::load_evict_first_if(own >= 0, values[slice * kSliceValues + i], from + slice * kSliceDim);
      }
    }
  }

  __device__ __forceinline__ KeyFragments widened() const {
    KeyFragments wide;
#pragma unroll
    for (int i = 0; i < kHeadSlices * kSliceValues; ++i) {
      wide.keys[i / kHeadParts][i % kHeadParts] = widened(keys[i / kHeadParts][i % kHeadParts]);
      wide.values[i] = widened(values[i]);
    }
    return wide;
  }

 private:
  __device__ __forceinline__ static Vec8<Operand> widened(const Vec8<Operand>& vec) { return vec; }
  __device__ __forceinline__ static Vec8<Operand> widened(const Vec8<Fp8>& codes) {
    return {widened_pair(codes, 0), widened_pair(codes, 1), widened_pair(codes, 2), widened_pair(codes, 3)};
  }
};

// One warp's result over the keys of `row` from `top` up to `end`. It is NaN if one of their pages is outside the pool.
__device__ __forceinline__ DecodeAccumulator attend(const DecodeParams& params, int row, int first_head, int top,
                                                    int end, unsigned lane) {
  const Pages& pages = params.pages;
  const int32_t* table = pages.of_row(row);
  int next[kSubsteps];  // the table is read a step ahead
  const auto is_valid = [&](int step_top, int substep) {
    return lane < kDecodeKeys && step_top + substep * kDecodeKeys + int(lane) < end;
  };
  const auto look_up = [&](int step_top) {
#pragma unroll
    for (int i = 0; i < kSubsteps; ++i)
      next[i] = is_valid(step_top, i) ? table[(step_top + i * kDecodeKeys + lane) >> pages.shift] : 0;
  };
  look_up(top);

  Vec8<Operand> query[kHeadParts];
#pragma unroll
  for (int part = 0; part < kHeadParts; ++part) {
    const Operand* from = token_of(params.q, row, first_head + lane / 4, 0) + part * kQuadFeatures + lane % 4 * 8;
    query[part] = ptx::load_if(lane / 4 < kWarpHeads, from);
#pragma unroll
    for (uint32_t& word : query[part].words) {
      const float2 pair = unpack_pair<Operand>(word);
      if constexpr (!std::is_same_v<Multiplied, Operand>) word = pack_pair<Multiplied>(pair.x, pair.y);
    }
  }
  const float scale = params.scale * pages.k.scale();

  DecodeAccumulator acc;
  bool strayed = false;
#pragma unroll 1
  for (; top < end; top += kStepKeys) {
    CachedFragments substeps[kSubsteps];
#pragma unroll
    for (int i = 0; i < kSubsteps; ++i) {
      strayed |= !pages.has(next[i]);
      const int page = is_valid(top, i) && pages.has(next[i]) ? next[i] : -1;
      substeps[i].load(pages, kv_head_of(first_head), top + i * kDecodeKeys, page, lane);
    }
    look_up(top + kStepKeys);
#pragma unroll
    for (int i = 0; i < kSubsteps; ++i) {
      acc.update<Multiplied>(query, substeps[i].widened(), end - top - i * kDecodeKeys, scale, lane, false);
    }
  }
  if (__any_sync(kAllLanes, strayed)) acc.row_sum = NAN;
  return acc;
}

// Before the PDL wait the counts and the table are only a guess, which is good enough to start on the first keys.
__device__ __forceinline__ void prefetch_guess(const DecodeParams& params, int team, int kv_head, unsigned lane) {
  constexpr int kLineElements = 128 / sizeof(Cached);
  const Pages& pages = params.pages;
  const Schedule<false> schedule(params.source, params.batch, params.teams);
  const auto place = schedule.find(team * schedule.share);
  if (place.row >= params.batch) return;
  const KeyRange range = schedule.range(place.row);
  const int top = range.first + place.step * kStepKeys;
#pragma unroll 1
  for (int key = top + lane; key < min(top + kStepKeys, range.end); key += kWarp) {
    const unsigned page = pages.of_row(place.row)[key >> pages.shift];
#pragma unroll
    for (int feature = 0; feature < kHeadDim && pages.has(page); feature += kLineElements) {
      ptx::prefetch_line_to_l2(pages.k.head(kv_head) + pages.k.offset(page, pages.slot_of(key)) + feature);
      ptx::prefetch_line_to_l2(pages.v.head(kv_head) + pages.v.offset(page, pages.slot_of(key)) + feature);
    }
  }
}

static __global__ void __launch_bounds__(kDecodeThreads, kDecodeCtasPerSm)
    paged_decode(const __grid_constant__ DecodeParams params) {
  const unsigned lane = threadIdx.x % kWarp, warp = blockIdx.x * kDecodeWarps + ptx::warp_index();
  const int team = warp / params.team_warps(), first_head = warp % params.team_warps() * kWarpHeads;
  if (team < params.teams) prefetch_guess(params, team, kv_head_of(first_head), lane);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();  // only now, so that `merge_shares` may read the counts before its own wait
  if (team >= params.teams) return;
  const Schedule<false> schedule(params.source, params.batch, params.teams);
  auto place = schedule.find(team * schedule.share);
#pragma unroll 1
  for (int left = schedule.share; left > 0 && place.row < params.batch; place = {place.row + 1, 0}) {
    const KeyRange range = schedule.range(place.row);
    const int steps = min(schedule.steps_in(range) - place.step, left), top = range.first + place.step * kStepKeys;
    const DecodeAccumulator acc =
        attend(params, place.row, first_head, top, min(range.end, top + steps * kStepKeys), lane);
    const size_t first = size_t(team + place.row) * params.heads + first_head;
    const float row_sum = lane_sum<4>(acc.row_sum);
    if (lane % 4 == 0 && lane / 4 < kWarpHeads) params.statistics[first + lane / 4] = {acc.row_max, row_sum};
    acc.store<kWarpHeads>(
        lane, [&](unsigned head, int slice) { return params.acc + (first + head) * kHeadDim + slice * kSliceDim; });
    left -= steps;
  }
}

inline cudaError_t launch_decode(const DecodeParams& params, cudaStream_t stream, bool dependent) {
  const unsigned ctas = ceil_div(params.teams * params.team_warps(), kDecodeWarps);
  Launch how = {ctas, kDecodeThreads, stream};
  how.dependent = dependent;
  GPT2_TRY(launch<paged_decode>(how, params));
  return launch_merge(params, stream);
}

}  // namespace gpt2::paged
