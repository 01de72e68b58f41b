// One query against its cache. With few heads, each one's keys are split among several CTAs, and proj merges the parts.
//
// Eight lanes share a key, so a CTA takes 32 keys a sweep. Each group of lanes keeps its own online softmax, and the
// groups meet only at the end. The first keys are in registers before the query exists.
#pragma once

#include "args.h"
#include "product.cuh"

namespace gpt2::hopper::decode {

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

  __device__ __forceinline__ Merged(const Part* parts, int count, int feature) {
    Merged each[kMostSplits];
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i) {
      const Part& part = parts[min(i, count - 1)];
      each[i].sums = *reinterpret_cast<const float4*>(part.sums + feature);
      each[i].peak = part.peak, each[i].total = part.total;
      peak = fmaxf(peak, part.peak);
    }
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i) {
      const float weight = i < count ? fast_exp2(each[i].peak - peak) : 0;
      total += weight * each[i].total;
      sums.x += weight * each[i].sums.x, sums.y += weight * each[i].sums.y;
      sums.z += weight * each[i].sums.z, sums.w += weight * each[i].sums.w;
    }
  }

  // Zeros if there was no key.
  __device__ __forceinline__ void store(Operand* to) const {
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    *reinterpret_cast<uint2*>(to) = {pack_pair<Operand>(sums.x * inverse, sums.y * inverse),
                                     pack_pair<Operand>(sums.z * inverse, sums.w * inverse)};
  }

 private:
  Merged() = default;
};

// Attention's result, as proj reads it: finished rows, or `splits` parts a head.
struct Attended {
  Operand* rows;
  Part* parts;
  int splits;

  template <class Staged>
  __device__ __forceinline__ void fetch(Staged& to, int top, int count, int width, int left, int depth) const {
    if (splits == 1) return Rows{rows}.fetch(to, top, count, width, left, depth);
    constexpr int kFours = 2 * Staged::kOctets;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * kFours; i += kCtaThreads) {
      const unsigned row = i / kFours, column = i % kFours * 4, at = (top + row) * width + left + column;
      if (column < depth) Merged(parts + at / kHead * splits, splits, at % kHead).store(&to.rows[row][column]);
    }
  }
};

// One lane's eight features, over the keys that its group has seen.
struct Running {
  float sums[8] = {}, peak = kNoPeak, total = 0;

  __device__ __forceinline__ void raise(float to) {
    const float decay = fast_exp2(peak - to);
    peak = to, total *= decay;
#pragma unroll
    for (float& sum : sums) sum *= decay;
  }

  // Only the first `valid` keys count, and the others' values must be finite. Called by whole warps.
  template <int kKeys>
  __device__ __forceinline__ void absorb(const float (&query)[8], const Octet<Operand> (&keys)[kKeys],
                                         const Octet<Operand> (&values)[kKeys], int valid) {
    float scores[kKeys], best = peak, features[8];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      keys[i].unpack(features);
      float dot = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) dot = fmaf(query[j], features[j], dot);
      dot = lane_sum<8>(dot);
      scores[i] = i < valid ? dot : -INFINITY, best = fmaxf(best, scores[i]);
    }
    raise(best);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float weight = fast_exp2(scores[i] - peak);
      total += weight;
      values[i].unpack(features);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(weight, features[j], sums[j]);
    }
  }

  // Joins the warp's four groups.
  __device__ __forceinline__ void store(Part& part) {
    const auto other = [](float value, int distance) { return __shfl_xor_sync(kAllLanes, value, distance); };
    const float half = fmaxf(peak, other(peak, 8));
    raise(fmaxf(half, other(half, 16)));
#pragma unroll
    for (int distance = 8; distance < kWarp; distance *= 2) {
      total += other(total, distance);
#pragma unroll
      for (float& sum : sums) sum += other(sum, distance);
    }
    if (const int lane = threadIdx.x % kWarp; lane < 8) {
      reinterpret_cast<Octet<float>*>(part.sums)[lane] = Octet<float>::pack(sums);
      if (lane == 0) part.peak = peak, part.total = total;
    }
  }
};

struct CachedAttention {
  static constexpr int kGroups = kCtaThreads / 8, kSweeps = 4, kBlock = kGroups * kSweeps;
  static constexpr int kBlocksAhead = 2;  // on their way to L2
  static_assert(kCtaWarps <= kMostSplits);
  using Memory = Part[kCtaWarps];

  const Operand* qkv;
  CacheView k, v;
  const int32_t *past, *start, *length;
  Attended out;
  int batch, heads, capacity;
  float scale;  // times log2(e)

  int ctas() const { return batch * heads * out.splits; }

  template <class Ready>
  __device__ __forceinline__ void run(Memory& parts, int cta, Ready ready) const {
    const int split = cta % out.splits, head = cta / out.splits % heads, row = cta / out.splits / heads;
    const int group = threadIdx.x / 8, feature = threadIdx.x % 8 * 8;
    Operand* const keys = k.data + row * k.batch_stride + head * k.head_stride;
    Operand* const values = v.data + row * v.batch_stride + head * v.head_stride;
    await_inputs();  // an earlier kernel may be writing the cache or its counts
    const int filled = past[row], lowest = start ? max(start[row], 0) : 0, limit = length ? length[row] : capacity;
    const bool fits = filled >= 0 && filled < capacity;
    const int cached = fits && lowest < limit ? max(min(filled, limit) - lowest, 0) : 0;
    const int share = round_up(ceil_div(cached, out.splits), kGroups), skipped = min(split * share, cached);
    const int first = cached ? lowest + skipped : 0, end = first + min(share, cached - skipped);

    Octet<Operand> key[kSweeps], value[kSweeps];
    const auto prefetch = [&](int top, int count) {
      if (threadIdx.x || top >= end) return;
      const unsigned bytes = min(count, end - top) * kHead * sizeof(Operand);
      prefetch_to_l2(keys + int64_t(top) * kHead, bytes), prefetch_to_l2(values + int64_t(top) * kHead, bytes);
    };
    const auto load = [&](int top) {
#pragma unroll
      for (int i = 0; i < kSweeps; ++i) {
        const int position = top + group + i * kGroups;
        key[i] = stream_if(position < end, keys + int64_t(position) * kHead + feature);
        value[i] = stream_if(position < end, values + int64_t(position) * kHead + feature);
      }
    };
    load(first), prefetch(first + kBlock, kBlocksAhead * kBlock);
    ready();

    const auto third = [&](int i) {
      return *reinterpret_cast<const Octet<Operand>*>(qkv + ((row * 3 + i) * heads + head) * kHead + feature);
    };
    const Octet<Operand> raw_query = third(0), new_key[] = {third(1)}, new_value[] = {third(2)};
    float query[8];
    raw_query.unpack(query);
#pragma unroll
    for (float& element : query) element *= scale;
    Running running;
    if (split == out.splits - 1 && threadIdx.x < kWarp && fits) {  // the new token joins the cache and the last part
      if (group < 2) {
        const auto word = [&](int i) { return group ? new_value[0].words[i] : new_key[0].words[i]; };
        *reinterpret_cast<uint4*>((group ? values : keys) + int64_t(filled) * kHead + feature) = {word(0), word(1),
                                                                                                  word(2), word(3)};
      }
      if (lowest <= filled && filled < limit) running.absorb(query, new_key, new_value, group == 0);
    }
#pragma unroll 1
    for (int top = first; top < end;) {
      running.absorb(query, key, value, ceil_div(end - top - group, kGroups));
      if ((top += kBlock) < end) load(top), prefetch(top + kBlocksAhead * kBlock, kBlock);
    }
    running.store(parts[threadIdx.x / kWarp]);
    __syncthreads();

    if (threadIdx.x >= kHead / 4) return;
    Merged merged(parts, kCtaWarps, threadIdx.x * 4);
    if (!fits) merged.total = NAN;
    if (out.splits == 1) return merged.store(out.rows + cta * kHead + threadIdx.x * 4);
    Part& part = out.parts[cta];
    reinterpret_cast<float4*>(part.sums)[threadIdx.x] = merged.sums;
    if (threadIdx.x == 0) part.peak = merged.peak, part.total = merged.total;
  }
};

}  // namespace gpt2::hopper::decode
