// Decode attention's step: up to eight queries against 32 keys, or 16 at head size 128, by one warp on mma.sync,
// straight from registers.
//
// S = Q K^T has the queries as its M, so a lane gets scores of query lane / 4. Those have the layout of the B operand
// of O^T = V^T P^T, which has the queries as its N. As in skinny_gemm.cuh, a lane loads eight neighbouring features.
#pragma once

#include "../../ptx/mma.cuh"
#include "../../ptx/warp.cuh"
#include "../attention/key_range.cuh"

namespace gpt2 {

constexpr int kDecodeQueries = 8, kDecodeKeys = 32 / kHeadSlices;
constexpr int kQuadFeatures = 32, kHeadParts = kHeadDim / kQuadFeatures;  // a quad of lanes loads one part at a time

// How many query heads of one token a warp takes: all that share a KV head, or the most that divide those and fit.
constexpr int shared_heads(int most = kDecodeQueries) { return kKvGroup % most ? shared_heads(most - 1) : most; }

// Whether the cache takes so long to read that the kernel should start on an empty card, without PDL. Behind a GEMM
// that takes whole SMs, the overlap gains little, and can slow all of the reading.
inline bool is_long_read(const AttentionArgs& args, int64_t kv_heads) {
  constexpr int64_t kKeyElements = 32 << 20;
  return args.batch * args.keys * kv_heads * kHeadDim >= kKeyElements;
}

// Where a step's keys and values lie, and how many of them are valid.
struct KeyStep {
  const Operand *keys, *values;
  int key_stride, value_stride;
  int count;
  int visible;  // to this lane's query
};

// A step's operands. What is not valid is never read.
struct KeyFragments {
  static constexpr int kSliceValues = kDecodeKeys / 4;
  Vec8<Operand> keys[kDecodeKeys / 8][kHeadParts] = {};   // key lane / 4 of each eight
  Vec8<Operand> values[kHeadSlices * kSliceValues] = {};  // keys 2 (lane mod 4) and the next, of each eight

  // The addresses are ready before the wait.
  __device__ __forceinline__ void wait_and_load(const KeyStep& step, unsigned lane, int any_size) {
    const Operand* key = step.keys + int64_t(lane / 4) * step.key_stride + lane % 4 * 8;
    const Operand* value = step.values + int64_t(lane % 4 * 2) * step.value_stride + lane / 4 * 8;
    int keys_left = step.count - lane / 4;
    int values_left = step.count - lane % 4 * 2;
    ptx::materialise(key, value, keys_left, values_left);
#pragma unroll
    for (auto& vec : values) ptx::fence_operand(vec.words);
    ptx::pdl_wait_in_place(any_size);
#pragma unroll
    for (int i = 0; i < kDecodeKeys / 8 * kHeadParts; ++i) {
      const int ahead = i / kHeadParts * 8, part = i % kHeadParts;
      ptx::load_evict_first_if(ahead < keys_left, keys[ahead / 8][part],
                               key + int64_t(ahead) * step.key_stride + part * kQuadFeatures);
    }
#pragma unroll
    for (int i = 0; i < kHeadSlices * kSliceValues; ++i) {
      const int ahead = i % kSliceValues / 2 * 8 + i % 2, slice = i / kSliceValues;
      ptx::load_evict_first_if(ahead < values_left, values[i],
                               value + int64_t(ahead) * step.value_stride + slice * kSliceDim);
    }
  }
};

// One warp's running output and online softmax.
struct DecodeAccumulator {
  // acc[4 s + j][2 h + i] is feature 8 (lane / 4) + 2 j + h of slice s, of query 2 (lane mod 4) + i
  float acc[4 * kHeadSlices][4] = {};
  float row_max = kEmptyMax;  // of query lane / 4
  float row_sum = 0;          // over this lane's keys

  // T is the type whose bits the query and the step hold.
  template <class T = Operand>
  __device__ __forceinline__ void update(const Vec8<Operand> (&query)[kHeadParts], const KeyFragments& step,
                                         int visible, float scale, unsigned lane, bool is_first) {
    float scores[kDecodeKeys / 8][2];
    float new_max = row_max;
    visible -= lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kDecodeKeys / 8; ++i) {
      // The MMA's lower half has the same queries' second step, so each half is right in one of two products.
      float dots[2][4] = {};
#pragma unroll
      for (int j = 0; j < 2 * kHeadParts; ++j) {
        const uint32_t* q = query[j / 2].words;
        const uint32_t* k = step.keys[i][j / 2].words + j % 2 * 2;
        ptx::mma_sync<T>(dots[j % 2], dots[j % 2] + 2, {q[0], q[2], q[1], q[3]}, k[0], k[1]);
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        scores[i][j] = 8 * i + j < visible ? (dots[0][j] + dots[1][2 + j]) * scale : -INFINITY;
        new_max = fmaxf(new_max, scores[i][j]);
      }
    }
    new_max = lane_max<4>(new_max);
    if (!is_first) rescale(fast_exp2(row_max - new_max), lane);
    row_max = new_max;
#pragma unroll
    for (int i = 0; i < kDecodeKeys / 8; i += 2) {
      const uint32_t p[2] = {exponentiate<T>(scores[i]), exponentiate<T>(scores[i + 1])};
#pragma unroll
      for (int j = 0; j < 4 * kHeadSlices; ++j) {
        const Vec8<Operand>* v = step.values + j / 4 * KeyFragments::kSliceValues + 2 * i;
        constexpr unsigned kLows = 0x5410, kHighs = 0x7632;
        const auto across_keys = [&](int key, unsigned halves) {
          return __byte_perm(v[key].words[j % 4], v[key + 1].words[j % 4], halves);
        };
        const ptx::MmaOperand values = {across_keys(0, kLows), across_keys(0, kHighs), across_keys(2, kLows),
                                        across_keys(2, kHighs)};
        ptx::mma_sync<T>(acc[j], acc[j] + 2, values, p[0], p[1]);
      }
    }
  }

  // Writes this lane's features of the first kQueries queries. `slice_at(query, slice)` says where those 64 begin.
  template <int kQueries, class SliceAt>
  __device__ __forceinline__ void store(unsigned lane, SliceAt slice_at) const {
#pragma unroll
    for (int i = 0; i < 2 * kHeadSlices; ++i) {
      const unsigned query = lane % 4 * 2 + i % 2;
      if (query >= kQueries) continue;
      const auto* own = acc + i / 2 * 4;
      float4* to = reinterpret_cast<float4*>(slice_at(query, i / 2) + lane / 4 * 8);
      to[0] = {own[0][i % 2], own[0][2 + i % 2], own[1][i % 2], own[1][2 + i % 2]};
      to[1] = {own[2][i % 2], own[2][2 + i % 2], own[3][i % 2], own[3][2 + i % 2]};
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ uint32_t exponentiate(const float (&scores)[2]) {
    const float2 p = {fast_exp2(scores[0] - row_max), fast_exp2(scores[1] - row_max)};
    row_sum += p.x + p.y;
    return pack_pair<T>(p.x, p.y);
  }

  __device__ __forceinline__ void rescale(float correction, unsigned lane) {
    row_sum *= correction;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float of_query = __shfl_sync(kAllLanes, correction, 4 * (lane % 4 * 2 + i));
#pragma unroll
      for (int j = 0; j < 8 * kHeadSlices; ++j) acc[j / 2][j % 2 * 2 + i] *= of_query;
    }
  }
};

// Two neighbouring features of one query, over some keys. With p = 2^(score - row_max), `acc` sums p · v.
struct PartialPair {
  float2 acc;
  float row_max, row_sum;
};

// kCount partial results for one slice of one query, in shared memory, as in Flash-Decoding.
template <int kCount>
struct alignas(16) Partials {
  float acc[kCount][kSliceDim];
  float2 statistics[kCount];  // row_max and row_sum

  __device__ __forceinline__ void clear(int index, unsigned lane) {
    reinterpret_cast<float2*>(acc[index])[lane] = {};
    statistics[index] = {kEmptyMax, 0};
  }

  // Gives a lane its two features, merged in a fixed order.
  __device__ __forceinline__ PartialPair combined(unsigned lane) const {
    PartialPair all = {{}, statistics[0].x, 0};
#pragma unroll
    for (int i = 1; i < kCount; ++i) all.row_max = fmaxf(all.row_max, statistics[i].x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float correction = fast_exp2(statistics[i].x - all.row_max);
      const float2 pair = reinterpret_cast<const float2*>(acc[i])[lane];
      all.row_sum += correction * statistics[i].y;
      all.acc = {all.acc.x + correction * pair.x, all.acc.y + correction * pair.y};
    }
    return all;
  }
};

}  // namespace gpt2
