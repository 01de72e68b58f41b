// The arguments of one-token attention's two kernels, and the layout of the partial results between them.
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
    const int64_t steps = own.batch * ceil_div(own.keys, kStepKeys);  // if the rows are full
    params.teams = args.splits ? std::min(args.splits * own.batch, steps) : ceil_div(steps, ceil_div(steps, resident));
    params.statistics = reinterpret_cast<float2*>(params.acc + params.results() * kHeadDim);
    return params;
  }
};

}  // namespace gpt2::paged
