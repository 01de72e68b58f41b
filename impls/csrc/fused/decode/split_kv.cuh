// Split-KV partial results, as in Flash-Decoding: how attention's CTAs store them, and how proj combines them.
#pragma once

#include "gemm.cuh"

namespace gpt2::fused::decode {

constexpr int kHead = 64, kMostSplits = 8;

// What some keys add to a head's result: weights are 2^(score - peak), and `total` is their sum.
struct alignas(16) Part {
  float sums[kHead], peak, total;
};

constexpr float kNoPeak = -0x1p127f;  // finite, so that two empty parts differ by zero and not by NaN

// Four neighbouring features of a head, merged from `count` parts.
struct Merged {
  float4 sums = {};
  float peak = kNoPeak, total = 0;

  // From shared memory.
  __device__ __forceinline__ static Merged of(const Part (&parts)[kMostSplits], int feature) {
    Merged each[kMostSplits];
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i)
      each[i] = {*reinterpret_cast<const float4*>(parts[i].sums + feature), parts[i].peak, parts[i].total};
    return of(each, kMostSplits);
  }

  // From other CTAs, whose parts may be pending. Each was posted with a total of 1, which is therefore not read.
  __device__ __forceinline__ static Merged fetch(const Part* parts, int count, int feature) {
    uint4 sums[kMostSplits] = {};
    uint32_t peaks[kMostSplits] = {};
    poll_until([&] {
      uint32_t highest = 0;
#pragma unroll
      for (int i = 0; i < kMostSplits; ++i) {
        if (i < count) ptx::load_relaxed(sums[i], parts[i].sums + feature), ptx::load_relaxed(peaks[i], &parts[i].peak);
      }
#pragma unroll
      for (int i = 0; i < kMostSplits; ++i) highest = max(max(highest, highest_of(sums[i])), peaks[i]);
      return highest != kPending;
    });
    Merged each[kMostSplits];
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i) each[i] = {reinterpret_cast<float4&>(sums[i]), __uint_as_float(peaks[i]), 1};
    return of(each, count);
  }

  // The same with a total of 1, and with zeros if there was no key.
  __device__ __forceinline__ Merged normalised() const {
    const float inverse = total == 0 ? 0 : __fdividef(1, total), weight = total == 0 ? kNoPeak : peak + __log2f(total);
    return {{sums.x * inverse, sums.y * inverse, sums.z * inverse, sums.w * inverse}, weight, 1};
  }

  __device__ __forceinline__ uint2 rounded() const {
    return {pack_pair<Operand>(sums.x, sums.y), pack_pair<Operand>(sums.z, sums.w)};
  }

 private:
  __device__ __forceinline__ static Merged of(const Merged (&each)[kMostSplits], int count) {
    Merged all;
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i) all.peak = fmaxf(all.peak, i < count ? each[i].peak : kNoPeak);
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i) {
      const float weight = i < count ? fast_exp2(each[i].peak - all.peak) : 0;
      all.total += weight * each[i].total;
      all.sums.x += weight * each[i].sums.x, all.sums.y += weight * each[i].sums.y;
      all.sums.z += weight * each[i].sums.z, all.sums.w += weight * each[i].sums.w;
    }
    return all;
  }
};

// Attention's result, as proj reads it: finished rows, or `splits` parts a head.
struct Attended {
  Operand* data;
  Part* parts;
  int splits;

  template <class Staged>
  __device__ __forceinline__ void fetch(Staged& to, int top, int count, int width, int left, int depth) const {
    if (splits == 1) return Rows{data}.fetch(to, top, count, width, left, depth);
    constexpr int kFours = 2 * Staged::kOctets;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * kFours; i += kCtaThreads) {
      const unsigned row = i / kFours, column = i % kFours * 4, at = (top + row) * width + left + column;
      if (column >= depth) continue;
      const Merged merged = Merged::fetch(parts + at / kHead * splits, splits, at % kHead);
      reinterpret_cast<uint2&>(to.rows[row][column]) = merged.normalised().rounded();
    }
  }

  // For the first 16 threads of attention's `cta`-th CTA: the four features of one as `pair` if they are finished, and
  // else as `sums` with the part's `peak`.
  __device__ __forceinline__ void post(int cta, uint2 pair, uint4 sums, uint32_t peak) const {
    if (splits == 1) return ptx::store_relaxed(data + cta * kHead + threadIdx.x * 4, pair);
    ptx::store_relaxed(parts[cta].sums + threadIdx.x * 4, sums);
    if (threadIdx.x == 0) ptx::store_relaxed(&parts[cta].peak, peak);
  }
};

}  // namespace gpt2::fused::decode
