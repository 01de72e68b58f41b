// Attention for up to eight queries a row, as in decode. It splits a head's keys (split-KV) among the warps of a
// cluster, which combine their results in the first CTA's shared memory.
//
// Reading a row's counts and only then its keys would take two trips to memory behind the PDL wait. So a CTA guesses:
// it reads the counts before the wait, prefetches those keys to L2, and works with them. Meanwhile it reads the counts
// again, and starts over if an earlier kernel has changed them.
#pragma once

#include <algorithm>

#include "../launch.cuh"
#include "../shared_memory.cuh"
#include "decode_mainloop.cuh"

namespace gpt2 {

constexpr int kMaxKvSplits = 8;  // CTAs of a cluster

// An Op for up to kTokens tokens of kHeads heads that share their keys, which it reads once. The grid is (splits, heads
// / kHeads, batch).
template <int kTokens, int kHeadCount, int kWarps, int kResident>
struct DecodeAttention {
  static constexpr int kHeads = kHeadCount, kQueries = kTokens * kHeads;
  static constexpr int kTokenSlices = kHeads * kHeadSlices;
  static constexpr int kSlices = kTokens * kTokenSlices;  // a warp combines one at a time
  static_assert(kQueries <= kDecodeQueries && kKvGroup % kHeads == 0);
  static constexpr int kCtaThreads = kWarps * kWarp, kCtasPerSm = kResident;
  static constexpr int kEarlySteps = 2;  // that a warp prefetches. More would push each other out of L2

  struct Memory {
    Partials<kWarps> of_warps[kSlices];
    Partials<kMaxKvSplits> of_ctas[kSlices];  // in the cluster's first CTA
    ptx::Mbarrier ctas_arrived;
    RowCounts counts;
  };

  KeySource source;
  HeadsView q;
  Operand* out;
  float scale;  // times log2(e)
  bool causal;

  __device__ __forceinline__ void run() const {
    Memory& memory = *reinterpret_cast<Memory*>(dynamic_shared);
    const int warp = ptx::warp_index();
    const unsigned lane = threadIdx.x % kWarp;
    ptx::pdl_launch_dependents();
    init(memory, warp, lane);
    Operand* first_out = out + (int64_t(row()) * source.seq * gridDim.y + blockIdx.y) * (kHeads * kHeadDim) + 2 * lane;
    ptx::materialise(first_out);

    KeyRange range;
    bool was_wrong;
#pragma unroll 1
    do {
      const RowCounts guess = memory.counts;
      RowCounts counts = guess;
      range = source.range(guess);
      const auto check_guess = [&] {
        if (warp == kWarps - 1) counts = source.counts(row());
      };
      store(attend(range, warp, lane, check_guess), memory, warp, lane);
      was_wrong = counts != guess;
      if (was_wrong) memory.counts = counts;
    } while (__builtin_expect(__syncthreads_or(was_wrong), 0));

#pragma unroll
    for (int first = 0; first < kSlices; first += kWarps) {
      const int slice = first + warp;
      if (slice >= min(source.seq * kTokenSlices, kSlices)) break;
      const PartialPair own = memory.of_warps[slice].combined(lane);
      if (splits() > 1) send(own, memory.of_ctas[slice], memory.ctas_arrived, lane);
      if (splits() == 1) finish(own, range, first_out, slice);
    }
#pragma unroll
    for (int first = 0; first < kSlices; first += kWarps) {
      const int slice = first + warp;
      if (slice >= min(source.seq * kTokenSlices, kSlices) || splits() == 1 || split()) break;
      memory.ctas_arrived.wait(0);
      finish(memory.of_ctas[slice].combined(lane), range, first_out, slice);
    }
    if (split() == splits() - 1 && first_head() % kKvGroup == 0) {
      // The last warps go first, since they have the least to combine.
      source.append<kCtaThreads, 1>(row(), kv_head(), range, 0, source.seq, kCtaThreads - 1 - threadIdx.x);
    }
  }

 private:
  __device__ __forceinline__ static int splits() { return gridDim.x; }
  __device__ __forceinline__ static int split() { return blockIdx.x; }
  __device__ __forceinline__ static int first_head() { return blockIdx.y * kHeads; }
  __device__ __forceinline__ static int kv_head() { return kv_head_of(first_head()); }
  __device__ __forceinline__ static int row() { return blockIdx.z; }

  __device__ __forceinline__ void init(Memory& memory, int warp, unsigned lane) const {
    if (threadIdx.x == 0) {
      memory.counts = source.counts(row());
      memory.ctas_arrived.init(1);
      memory.ctas_arrived.arrive_expect_tx(splits() * source.seq * kTokenSlices * (kSliceDim + 2) * sizeof(float));
    }
    if (splits() == 1) return __syncthreads();
    for (int slice = warp; slice < kSlices; slice += kWarps) {
      for (int absent = splits(); absent < kMaxKvSplits; ++absent) memory.of_ctas[slice].clear(absent, lane);
    }
    ptx::sync_mbarrier_init<kMaxKvSplits>();
  }

  // The steps are the queries' own keys, and then the earlier keys from the first on. The cluster's warps take them in
  // turn. `after_wait()` is called once, with the first loads in flight.
  template <class AfterWait>
  __device__ __forceinline__ DecodeAccumulator attend(KeyRange range, int warp, unsigned lane,
                                                      AfterWait after_wait) const {
    const int worker = warp * splits() + split();
    const int stride = kWarps * splits() * kDecodeKeys;
    const int end = range.earlier_end();
    int top = range.first + (worker - 1) * kDecodeKeys;
    if (ptx::elect_one()) {
#pragma unroll 1
      for (int i = worker == 0; i < kEarlySteps; ++i) {
        source.prefetch(row(), kv_head(), top + i * stride, min(kDecodeKeys, end - top - i * stride));
      }
    }
    KeyStep step = worker ? earlier_step(top, end) : own_step(range, lane / 4 / kHeads);
    const Operand* query_row = token_of(q, row(), first_head() + lane / 4 % kHeads, lane / 4 / kHeads) + lane % 4 * 8;
    int loads_query = lane / 4 < source.seq * kHeads && (step.count > 0 || top + stride < end);
    ptx::materialise(query_row, loads_query);

    DecodeAccumulator acc;
    Vec8<Operand> query[kHeadParts] = {};
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      KeyFragments fragments;
      fragments.wait_and_load(step, lane, source.seq);
#pragma unroll
      for (int part = 0; part < kHeadParts; ++part) {
        ptx::load_streaming_if(is_first && loads_query, query[part], query_row + part * kQuadFeatures);
      }
      if (is_first) after_wait();
      acc.update(query, fragments, step.visible, scale, lane, is_first);
      top += stride;
      if (top >= end) return acc;
      step = earlier_step(top, end);
    }
  }

  __device__ __forceinline__ KeyStep step_in(const HeadsView& k, const HeadsView& v, int top, int count,
                                             int visible) const {
    return {token_of(k, row(), kv_head(), top),
            token_of(v, row(), kv_head(), top),
            int(k.seq_stride),
            int(v.seq_stride),
            count,
            visible};
  }

  __device__ __forceinline__ KeyStep earlier_step(int top, int end) const {
    return step_in(source.earlier_k, source.earlier_v, top, end - top, end - top);
  }

  __device__ __forceinline__ KeyStep own_step(KeyRange range, int token) const {
    const int first = range.own_first();
    const int visible_end = causal ? min(range.own_end(), token + 1) : range.own_end();
    return step_in(source.own_k, source.own_v, source.own_origin(range) + first, range.own_end() - first,
                   visible_end - first);
  }

  __device__ __forceinline__ static void store(const DecodeAccumulator& from, Memory& memory, int warp, unsigned lane) {
    const float row_sum = lane_sum<4>(from.row_sum);
    const auto partials = [&](unsigned query, int slice) -> auto& {
      return memory.of_warps[query * kHeadSlices + slice];
    };
#pragma unroll
    for (int slice = 0; slice < kHeadSlices; ++slice) {
      if (lane % 4 == 0 && lane / 4 < kQueries) partials(lane / 4, slice).statistics[warp] = {from.row_max, row_sum};
    }
    from.store<kQueries>(lane, [&](unsigned query, int slice) { return partials(query, slice).acc[warp]; });
  }

  // To the cluster's first CTA.
  __device__ __forceinline__ static void send(PartialPair partial, Partials<kMaxKvSplits>& to, ptx::Mbarrier& arrived,
                                              unsigned lane) {
    const auto there = [](const void* here) { return ptx::map_to_cta(ptx::shared_address(here), 0); };
    ptx::store_to_cta(there(to.acc[split()] + 2 * lane), there(&arrived), partial.acc);
    if (lane == 0)
      ptx::store_to_cta(there(to.statistics + split()), there(&arrived), {partial.row_max, partial.row_sum});
  }

  // The best key has a p of 1, so a smaller sum means that there is none, and the result is zero.
  __device__ __forceinline__ static void finish(PartialPair all, KeyRange range, Operand* first_out, unsigned slice) {
    const float inverse = range.fits ? __fdividef(1, fmaxf(all.row_sum, 0.5f)) : NAN;
    ptx::store_word(first_out + (slice / kTokenSlices * gridDim.y * kTokenSlices + slice % kTokenSlices) * kSliceDim,
                    pack_pair<Operand>(all.acc.x * inverse, all.acc.y * inverse));
  }
};

template <class Kernel, class Op>
cudaError_t launch_decode_attention(const CachedAttentionArgs& args, int splits) {
  const AttentionArgs& own = args.attention;
  const Op op = {KeySource::of(args), own.q, own.out, own.scale * kLog2e, own.causal != 0};
  Launch how = {dim3(splits, own.heads / Op::kHeads, own.batch), Op::kCtaThreads, own.call.stream};
  how.cluster = splits;
  how.dependent = kHeadSlices == 1 || !is_long_read(own, own.heads / kKvGroup);  // heads of 64 do not slow down
  return launch<Kernel::template of<Op>, sizeof(typename Op::Memory)>(how, op);
}

// The keys are split until the card is full, which keeps enough loads in flight. While it has room for one more warp in
// each CTA, that one spares the others the step for the new tokens.
template <class Kernel>
cudaError_t launch_decode(const CachedAttentionArgs& args) {
  const AttentionArgs& own = args.attention;
  if (own.head_dim != kHeadDim) return cudaErrorInvalidValue;
  using Wide = DecodeAttention<1, shared_heads(), 4 * kHeadSlices + 1, 2 / kHeadSlices>;
  const int64_t room = Wide::kCtasPerSm * sm_count() / (own.batch * own.heads / (own.seq > 1 ? 1 : Wide::kHeads));
  const int splits =
      std::clamp<int64_t>(std::min(room, ceil_div(own.keys, 4 * kHeadSlices * kDecodeKeys)), 1, kMaxKvSplits);
  if (own.seq > 1) return launch_decode_attention<Kernel, DecodeAttention<kDecodeQueries, 1, 5, 2>>(args, splits);
  return room ? launch_decode_attention<Kernel, Wide>(args, splits)
              : launch_decode_attention<Kernel, DecodeAttention<1, Wide::kHeads, 4, 3>>(args, splits);
}

}  // namespace gpt2
