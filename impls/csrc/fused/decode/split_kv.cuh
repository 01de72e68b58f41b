// Split-KV partial results, as in Flash-Decoding: how attention's CTAs store them, and how proj combines them.
#pragma once

#include "gemm.cuh"

namespace gpt2::fused::decode {

constexpr int kHeadDim = 64, kMaxSplits = 8;

// What some keys add to a head's result, with p = 2^(score - row_max): `acc` is the sum of p · v, and `row_sum` of p.
struct alignas(16) Partial {
  float acc[kHeadDim], row_max, row_sum;
};

// Four neighbouring features of a head, combined from several partials.
struct Combined {
  float4 acc = {};
  float row_max = kEmptyMax;
  float row_sum = 0;

  // From shared memory.
  __device__ __forceinline__ static Combined of(const Partial (&partials)[kMaxSplits], int feature) {
    Combined each[kMaxSplits];
#pragma unroll
    for (int i = 0; i < kMaxSplits; ++i) {
      each[i] = {*reinterpret_cast<const float4*>(partials[i].acc + feature), partials[i].row_max, partials[i].row_sum};
    }
    return of(each, kMaxSplits);
  }

  // From other CTAs, whose partials may be pending. They are stored normalised, so row_sum is 1 and is not read.
  __device__ __forceinline__ static Combined fetch(const Partial* partials, int count, int feature) {
    uint4 acc[kMaxSplits] = {};
    uint32_t row_maxes[kMaxSplits] = {};
    poll_until([&] {
      uint32_t highest = 0;
#pragma unroll
      for (int i = 0; i < kMaxSplits; ++i) {
        if (i < count) {
          ptx::load_relaxed(acc[i], partials[i].acc + feature);
          ptx::load_relaxed(row_maxes[i], &partials[i].row_max);
        }
      }
#pragma unroll
      for (int i = 0; i < kMaxSplits; ++i) highest = max(max(highest, max_word(acc[i])), row_maxes[i]);
      return highest != kPending;
    });
    Combined each[kMaxSplits];
#pragma unroll
    for (int i = 0; i < kMaxSplits; ++i) {
      each[i] = {reinterpret_cast<float4&>(acc[i]), __uint_as_float(row_maxes[i]), 1};
    }
    return of(each, count);
  }

  // The same with a row_sum of 1, so that row_max becomes the log-sum-exp. Zeros if there was no key.
  __device__ __forceinline__ Combined normalised() const {
    const float inverse = row_sum == 0 ? 0 : __fdividef(1, row_sum);
    const float lse = row_sum == 0 ? kEmptyMax : row_max + __log2f(row_sum);
    return {{acc.x * inverse, acc.y * inverse, acc.z * inverse, acc.w * inverse}, lse, 1};
  }

  __device__ __forceinline__ uint2 rounded() const {
    return {pack_pair<Operand>(acc.x, acc.y), pack_pair<Operand>(acc.z, acc.w)};
  }

 private:
  __device__ __forceinline__ static Combined of(const Combined (&each)[kMaxSplits], int count) {
    Combined all;
#pragma unroll
    for (int i = 0; i < kMaxSplits; ++i) all.row_max = fmaxf(all.row_max, i < count ? each[i].row_max : kEmptyMax);
#pragma unroll
    for (int i = 0; i < kMaxSplits; ++i) {
      const float correction = i < count ? fast_exp2(each[i].row_max - all.row_max) : 0;
      all.row_sum += correction * each[i].row_sum;
      all.acc.x += correction * each[i].acc.x;
      all.acc.y += correction * each[i].acc.y;
      all.acc.z += correction * each[i].acc.z;
      all.acc.w += correction * each[i].acc.w;
    }
    return all;
  }
};

// Attention's result, as proj reads it: finished rows, or `splits` partials a head.
struct AttentionOutput {
  Operand* data;
  Partial* partials;
  int splits;

  template <class ActivationTile>
  __device__ __forceinline__ void fetch(ActivationTile& to, int top, int count, int width, int left,
                                        int k_count) const {
    if (splits == 1) return PendingRows{data}.fetch(to, top, count, width, left, k_count);
    constexpr int kFours = 2 * ActivationTile::kVecs;
#pragma unroll 1
    for (unsigned i = unhoisted(threadIdx.x); i < count * kFours; i += kCtaThreads) {
      const unsigned row = i / kFours;
      const unsigned column = i % kFours * 4;
      const unsigned at = (top + row) * width + left + column;
      if (column >= k_count) continue;
      const Combined combined = Combined::fetch(partials + at / kHeadDim * splits, splits, at % kHeadDim);
      reinterpret_cast<uint2&>(to.rows[row][column]) = combined.normalised().rounded();
    }
  }

  // Called by the first 16 threads of attention's `cta`-th CTA, with four features each. Stores `pair` if there is one
  // split, and otherwise `acc` and `row_max`.
  __device__ __forceinline__ void store(int cta, uint2 pair, uint4 acc, uint32_t row_max) const {
    if (splits == 1) return ptx::store_relaxed(data + cta * kHeadDim + threadIdx.x * 4, pair);
    ptx::store_relaxed(partials[cta].acc + threadIdx.x * 4, acc);
    if (threadIdx.x == 0) ptx::store_relaxed(&partials[cta].row_max, row_max);
  }
};

}  // namespace gpt2::fused::decode
