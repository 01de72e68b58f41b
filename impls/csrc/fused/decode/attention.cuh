// One query against its cache. With few heads, each one's keys are split among several CTAs, and proj merges the parts.
//
// Eight lanes share a key, so a CTA takes 32 keys a sweep. Each group of lanes keeps its own online softmax, and the
// groups meet only at the end. The first keys are in registers before the query exists.
#pragma once

#include "args.h"
#include "split_kv.cuh"

namespace gpt2::fused::decode {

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
  static_assert(kCtaWarps == kMostSplits);
  using Memory = Part[kCtaWarps];

  const Operand* qkv;
  CacheView k, v;
  const int32_t *past, *start, *length;
  Attended out;
  int batch, heads, capacity;
  float scale;  // times log2(e)

  int ctas() const { return batch * heads * out.splits; }

  // The cached keys that one CTA takes, which lie inside the cache whatever the counts hold, and the new token's place.
  struct Share {
    int first, end, filled;
    bool fits, sees_itself;
  };

  __device__ __forceinline__ Share share_of(int row, int split) const {
    const auto read = [&](const int32_t* counts) { return __ldcg(counts + row); };  // past L1, which may have a guess
    const int filled = read(past), lowest = start ? max(read(start), 0) : 0, limit = length ? read(length) : capacity;
    const bool fits = filled >= 0 && filled < capacity;
    const int cached = fits && lowest < limit ? max(min(filled, limit) - lowest, 0) : 0;
    const int each = round_up(ceil_div(cached, out.splits), kGroups), skipped = min(split * each, cached);
    const int first = cached ? lowest + skipped : 0;
    return {first, first + min(each, cached - skipped), filled, fits, lowest <= filled && filled < limit};
  }

  __device__ __forceinline__ void mark(int cta) const {
    if (threadIdx.x < kHead / 4)
      out.post(cta, {kPending, kPending}, {kPending, kPending, kPending, kPending}, kPending);
  }

  template <class Ready, class Near>
  __device__ __forceinline__ void run(Memory& parts, int cta, Ready ready, Near near) const {
    const int split = cta % out.splits, head = cta / out.splits % heads, row = cta / out.splits / heads;
    const int group = threadIdx.x / 8, feature = threadIdx.x % 8 * 8;
    Operand* const keys = k.data + row * k.batch_stride + head * k.head_stride;
    Operand* const values = v.data + row * v.batch_stride + head * v.head_stride;
    const auto prefetch = [&](int top, int count, int end) {
      if (threadIdx.x || top >= end) return;
      const unsigned bytes = min(count, end - top) * kHead * sizeof(Operand);
      ptx::prefetch_to_l2(keys + int64_t(top) * kHead, bytes),
          ptx::prefetch_to_l2(values + int64_t(top) * kHead, bytes);
    };
    // An earlier kernel may be writing the cache or its counts, so until the wait they serve only as a hint.
    const Share guess = share_of(row, split);
    prefetch(guess.first, (1 + kBlocksAhead) * kBlock, guess.end);
    ptx::await_inputs();
    const Share share = share_of(row, split);
    const int first = share.first, end = share.end;

    Octet<Operand> key[kSweeps], value[kSweeps];
    const auto load = [&](int top) {
#pragma unroll
      for (int i = 0; i < kSweeps; ++i) {
        const int position = top + group + i * kGroups;
        key[i] = ptx::stream_if(position < end, keys + int64_t(position) * kHead + feature);
        value[i] = ptx::stream_if(position < end, values + int64_t(position) * kHead + feature);
      }
    };
    load(first);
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
    if (split == out.splits - 1 && threadIdx.x < kWarp &&
        share.fits) {  // the new token joins the cache and the last part
      if (group < 2) {
        const auto word = [&](int i) { return group ? new_value[0].words[i] : new_key[0].words[i]; };
        *reinterpret_cast<uint4*>((group ? values : keys) + int64_t(share.filled) * kHead + feature) = {
            word(0), word(1), word(2), word(3)};
      }
      if (share.sees_itself) running.absorb(query, new_key, new_value, group == 0);
    }
#pragma unroll 1
    for (int top = first; top < end;) {
      running.absorb(query, key, value, ceil_div(end - top - group, kGroups));
      if ((top += kBlock) < end) load(top), prefetch(top + kBlocksAhead * kBlock, kBlock, end);
    }
    near();
    running.store(parts[threadIdx.x / kWarp]);
    __syncthreads();

    if (threadIdx.x >= kHead / 4) return;
    Merged merged = Merged::of(parts, threadIdx.x * 4);
    if (!share.fits) merged.total = NAN;
    merged = merged.normalised();
    out.post(cta, merged.rounded(), reinterpret_cast<uint4&>(merged.sums), __float_as_uint(merged.peak));
  }
};

}  // namespace gpt2::fused::decode
