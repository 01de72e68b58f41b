// Attention of one token a row over pages, as two kernels.
//
// In the first, a team has a warp for each KV head, so that the whole of a page is read at about one time. A warp takes
// all that head's query heads through its team's share of the keys (schedule.cuh), with decode attention's step. The
// second merges each row's partial results by their maxima and sums, in a fixed order.
#pragma once

#include <algorithm>

#include "../common/launch.cuh"
#include "schedule.cuh"

namespace gpt2::paged {

constexpr int kDecodeWarps = 4, kDecodeThreads = kDecodeWarps * kWarp, kDecodeCtasPerSm = 3;
constexpr int kWarpHeads = shared_heads();

struct DecodeParams {
  Pages pages;
  KeySource source;
  HeadsView q;
  Operand* out;
  float* acc;          // (slots, heads, kHeadDim)
  float2* statistics;  // (slots, heads): row_max and row_sum
  int batch, heads, teams;
  float scale;  // times log2(e)

  __host__ __device__ int team_warps() const { return heads / kWarpHeads; }
  size_t results() const { return size_t(teams + batch) * heads; }
  size_t bytes() const { return results() * (kHeadDim * sizeof(float) + sizeof(float2)); }

  static DecodeParams of(const AppendingPagedArgs& args, void* workspace) {
    const AttentionArgs& own = args.paged.attention;
    DecodeParams params = {Pages::of(args.paged), key_counts(args), own.q, own.out, static_cast<float*>(workspace)};
    params.batch = own.batch;
    params.heads = own.heads;
    params.scale = own.scale * kLog2e;
    const int64_t resident = std::max(sm_count() * kDecodeCtasPerSm * kDecodeWarps / params.team_warps(), 1);
    params.teams =
        std::min(args.splits ? args.splits * own.batch : resident, own.batch * ceil_div(own.keys, kStepKeys));
    params.statistics = reinterpret_cast<float2*>(params.acc + params.results() * kHeadDim);
    return params;
  }
};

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

static __global__ void __launch_bounds__(kDecodeThreads, kDecodeCtasPerSm)
    paged_decode(const __grid_constant__ DecodeParams params) {
  const unsigned lane = threadIdx.x % kWarp, warp = blockIdx.x * kDecodeWarps + ptx::warp_index();
  const int team = warp / params.team_warps(), first_head = warp % params.team_warps() * kWarpHeads;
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

// A CTA takes one head of one row, and its warps take that row's slots in turn.
static __global__ void __launch_bounds__(kDecodeThreads) merge_shares(const __grid_constant__ DecodeParams params) {
  constexpr int kInFlight = 8;
  __shared__ Partials<kDecodeWarps> of_warps[kHeadSlices];
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int row = blockIdx.x / params.heads, head = blockIdx.x % params.heads;
  ptx::pdl_launch_dependents();
  const Schedule<true> schedule(params.source, params.batch, params.teams);
  const KeyRange range = schedule.range(row);
  const int first_step = schedule.steps_before(row);
  const int last_team = (first_step + schedule.steps_in(range) - 1) / schedule.share;
  ptx::pdl_wait();

  float row_max = kEmptyMax, row_sum = 0;
  float2 acc[kHeadSlices] = {};
  for (int top = first_step / schedule.share + warp; top <= last_team; top += kInFlight * kDecodeWarps) {
    float2 statistics[kInFlight], pairs[kInFlight][kHeadSlices];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int team = top + i * kDecodeWarps;
      const size_t at = size_t(team + row) * params.heads + head;
      statistics[i] = team <= last_team ? params.statistics[at] : float2{kEmptyMax, 0};
#pragma unroll
      for (int slice = 0; slice < kHeadSlices; ++slice) {
        const auto* from = reinterpret_cast<const float2*>(params.acc + at * kHeadDim + slice * kSliceDim);
        pairs[i][slice] = team <= last_team ? from[lane] : float2{};
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float new_max = fmaxf(row_max, statistics[i].x);
      const float mine = fast_exp2(row_max - new_max), theirs = fast_exp2(statistics[i].x - new_max);
      row_max = new_max;
      row_sum = row_sum * mine + statistics[i].y * theirs;
#pragma unroll
      for (int slice = 0; slice < kHeadSlices; ++slice) {
        acc[slice] = {acc[slice].x * mine + pairs[i][slice].x * theirs,
                      acc[slice].y * mine + pairs[i][slice].y * theirs};
      }
    }
  }
#pragma unroll
  for (int slice = 0; slice < kHeadSlices; ++slice) {
    reinterpret_cast<float2*>(of_warps[slice].acc[warp])[lane] = acc[slice];
    if (lane == 0) of_warps[slice].statistics[warp] = {row_max, row_sum};
  }
  const float v_scale = params.pages.v.scale();
  __syncthreads();
  if (warp >= kHeadSlices) return;
  const PartialPair all = of_warps[warp].combined(lane);
  const float factor = !range.fits ? NAN : all.row_sum == 0 ? 0 : __fdividef(v_scale, all.row_sum);
  ptx::store_word(params.out + size_t(blockIdx.x) * kHeadDim + warp * kSliceDim + 2 * lane,
                  pack_pair<Operand>(all.acc.x * factor, all.acc.y * factor));
}

inline cudaError_t launch_decode(const DecodeParams& params, cudaStream_t stream) {
  const unsigned ctas = ceil_div(params.teams * params.team_warps(), kDecodeWarps);
  GPT2_TRY(launch<paged_decode>({ctas, kDecodeThreads, stream}, params));
  return launch<merge_shares>({unsigned(params.batch * params.heads), kDecodeThreads, stream}, params);
}

}  // namespace gpt2::paged
