// LayerNorm, a warp per row: 16-byte accesses, statistics in fp32.
//
// A warp keeps the first kCachedVecs * 256 elements of its row in registers, so a row that fits is read once.
// Longer rows read their tail again for each pass. The variance is taken about the mean, not as a difference of
// moments, so rows with a large mean lose nothing. Widths must be multiples of 8.
#pragma once

#include "../ptx/memory.cuh"
#include "launch.cuh"
#include "math.cuh"

namespace gpt2 {

// Returns use(count), for the kCachedVecs that suits a width.
template <class Use>
cudaError_t with_cached_vecs(int64_t width, Use use) {
  const int64_t needed = ceil_div(width, 8 * kWarp);
  if (needed <= 3) return use(std::integral_constant<int, 3>{});
  if (needed <= 4) return use(std::integral_constant<int, 4>{});
  return use(std::integral_constant<int, 7>{});
}

// The work of the `cta`-th CTA, which has kWarps warps. `args` has the fields of LayernormArgs, and its `out` may be of
// a narrower type than the rest. If that is FP8, it has `scales` too, which RowScale fills.
template <int kCachedVecs, int kWarps, class RowScale = void, class Args>
__device__ __forceinline__ void normalise_rows(const Args& args, unsigned cta) {
  using Vec = Vec8<std::decay_t<decltype(*args.x)>>;
  using Result = Vec8<std::decay_t<decltype(*args.out)>>;
  const int lane = threadIdx.x % kWarp;
  const int vecs = args.width / Vec::kSize;
  const int64_t row = int64_t(cta) * kWarps + threadIdx.x / kWarp;
  ptx::pdl_launch_dependents();
  constexpr int kLineElements = 128 / sizeof(*args.weight);
  for (int at = threadIdx.x * kLineElements; cta == 0 && at < args.width; at += kWarps * kWarp * kLineElements) {
    ptx::prefetch_line_to_l2(args.weight + at);  // only a hint, since an earlier kernel may be writing these too
    ptx::prefetch_line_to_l2(args.bias + at);
  }
  ptx::pdl_wait();
  if (row >= args.rows) return;

  const Vec* x = reinterpret_cast<const Vec*>(args.x) + row * vecs;
  const Vec* gammas = reinterpret_cast<const Vec*>(args.weight);
  const Vec* betas = reinterpret_cast<const Vec*>(args.bias);
  Vec cached[kCachedVecs] = {}, cached_gammas[kCachedVecs] = {}, cached_betas[kCachedVecs] = {};
#pragma unroll
  for (int i = 0; i < kCachedVecs; ++i) {  // gamma and beta too, or their loads would stall between the stores
    const int at = lane + i * kWarp;
    if (at < vecs) {
      cached[i] = x[at];
      cached_gammas[i] = gammas[at];
      cached_betas[i] = betas[at];
    }
  }
  // Without a branch around the zeros past the row's end, the vectors' arithmetic overlaps. With many vectors that
  // takes so many registers that fewer rows are in flight.
  constexpr bool kVisitsZeros = kCachedVecs <= 3;
  const auto for_each_vec = [&](auto visit) {
    float values[Vec::kSize];
#pragma unroll
    for (int i = 0; i < kCachedVecs; ++i) {
      if (kVisitsZeros || lane + i * kWarp < vecs) {
        cached[i].unpack(values);
        visit(lane + i * kWarp, values, cached_gammas[i], cached_betas[i]);
      }
    }
#pragma unroll 1
    for (int at = lane + kCachedVecs * kWarp; at < vecs; at += kWarp) {
      Vec(x[at]).unpack(values);
      visit(at, values, gammas[at], betas[at]);
    }
  };

  float sum = 0, squares = 0;
  for_each_vec([&](int, auto& values, auto&, auto&) {
    float part = 0;
    for (float value : values) part += value;
    sum += part;
  });
  // Multiplying by the reciprocal, with one correction step, is as exact as a division, whose slow path would spill the
  // cached values.
  const float total = lane_sum(sum);
  const float width = args.width;
  const float inverse_width = __fdividef(1, width);
  const float mean = fmaf(fmaf(-(total * inverse_width), width, total), inverse_width, total * inverse_width);
  for_each_vec([&](int at, auto& values, auto&, auto&) {
    float part = 0;
    for (float value : values) part += (value - mean) * (value - mean);
    if (at < vecs) squares += part;
  });
  const float rstd = rsqrtf(lane_sum(squares) * inverse_width + args.eps);

  const auto for_each_result = [&](auto visit) {
    for_each_vec([&](int at, auto& values, Vec gamma_vec, Vec beta_vec) {
      float gamma[Vec::kSize], beta[Vec::kSize];
      gamma_vec.unpack(gamma);
      beta_vec.unpack(beta);
#pragma unroll
      for (int i = 0; i < Vec::kSize; ++i) values[i] = (values[i] - mean) * rstd * gamma[i] + beta[i];
      visit(at, values);
    });
  };
  float inverse_scale = 1;
  if constexpr (std::is_same_v<Result, Vec8<Fp8>>) {
    float largest = 0;
    for_each_result([&](int, auto& values) {
      for (float value : values) largest = fmaxf(largest, fabsf(value));
    });
    inverse_scale = RowScale::store(largest, args.scales + row);
  }
  for_each_result([&](int at, auto& values) {
    for (float& value : values) value *= inverse_scale;
    if (at < vecs) reinterpret_cast<Result*>(args.out)[row * vecs + at] = Result::pack(values);
  });
}

}  // namespace gpt2
