// Hopper's attention over pages, for several tokens a row. The main loop and the masks are those of a dense cache. A
// page may be as small as one key, so in place of TMA the spare warps copy each block, and widen FP8 on the way.
#pragma once

#include "../ptx/cp_async.cuh"
#include "../sm90/attention.cuh"
#include "pages.cuh"

namespace gpt2::paged {

struct PagedKeys : BoundedKeys {
  using Args = AppendingPagedArgs;
  static constexpr bool kMayHaveCache = false, kProducerLoads = false;
  Pages pages;

  static const AttentionArgs& attention_of(const Args& args) { return args.paged.attention; }

  cudaError_t describe(const Args& args) {
    source = key_counts(args);
    pages = Pages::of(args.paged);
    return cudaSuccess;
  }

  __device__ __forceinline__ void prefetch_maps() const {}

  // This thread's share of a block's keys or values, under TMA's swizzle. Invalid ones become zeros, and those of a
  // page outside the pool NaN.
  template <int kThreads>
  __device__ __forceinline__ void copy(unsigned char* to, const Pool& pool, QueryTile tile, int top,
                                       Blocks::Extent valid, unsigned thread) const {
    constexpr int kLanes = kHeadDim / 8, kKeysAtOnce = kThreads / kLanes, kInFlight = 4;
    const unsigned vec = thread % kLanes;
    const int32_t* table = pages.of_row(tile.batch);
    const Cached* head = pool.head(kv_head_of(tile.head)) + vec * 8;
    const float scale = pool.scale();
#pragma unroll kInFlight
    for (int key = thread / kLanes; key < kKeyBlock; key += kKeysAtOnce) {
      const bool is_valid = key >= valid.first && key < valid.end;
      const unsigned page = is_valid ? table[(top + key) >> pages.shift] : 0;
      const Cached* from = head + pool.offset(pages.has(page) ? page : 0, pages.slot_of(top + key));
      auto* place = reinterpret_cast<Vec8<Operand>*>(to + vec / 8 * kSliceBytes + key * kBoxRowBytes) + (vec ^ key) % 8;
      if (pages.has(page)) {
        copy_vec(place, from, is_valid, scale);
      } else {
        *place = {~0u, ~0u, ~0u, ~0u};
      }
    }
  }

 private:
  __device__ __forceinline__ static void copy_vec(Vec8<Operand>* to, const Operand* from, bool is_valid, float) {
    ptx::cp_async(to, from, is_valid);
  }

  __device__ __forceinline__ static void copy_vec(Vec8<Operand>* to, const Fp8* from, bool is_valid, float scale) {
    const Vec8<Fp8> codes = is_valid ? *reinterpret_cast<const Vec8<Fp8>*>(from) : Vec8<Fp8>{};
    Vec8<Operand> wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_pair<__half>(widened_pair(codes, i));
      wide.words[i] = pack_pair<Operand>(pair.x * scale, pair.y * scale);
    }
    *to = wide;
  }
};

struct Prefill : sm90::Attention<sm90::AttentionTile<1>, PagedKeys> {
  static constexpr int kLentRegisters = 16;

  __device__ __forceinline__ void run() const { sm90::run_op(*this); }

  // A block is handed over once the next one's copies are under way. The consumers hold two stages, so that takes a
  // third.
  template <int kSpareThreads>
  __device__ __forceinline__ void assist(int thread) const {
    auto& pipeline = OpMemory<Attention>::Shared::control().pipeline;
    using MainPipeline = std::remove_reference_t<decltype(pipeline)>;
    static_assert(MainPipeline::kStages >= 3);
    typename MainPipeline::State state;
    int pending = -1;  // the stage that is not handed over yet
    const auto hand_over = [&] {
      ptx::fence_proxy_async_shared();
      ptx::named_sync(sm90::kPagesCopied, kSpareThreads);
      if (thread == 0 && pending >= 0) pipeline.full[pending].arrive();
    };
    for_each_tile(PdlDependency{}.worker_id<1>(), [&](QueryTile tile, int) {
      const auto blocks = keys.blocks(params, tile);
#pragma unroll 1
      for (int block = blocks.last; block >= 0; --block, state.advance()) {
        const auto valid = blocks.extent(block);
        const int top = valid.top + (blocks.is_own(block) ? blocks.range.offset : 0);
        unsigned char* to = static_cast<unsigned char*>(__cvta_shared_to_generic(pipeline.address(state)));
        pipeline.empty[state.stage].wait(state.phase ^ 1);
        keys.copy<kSpareThreads>(to, keys.pages.k, tile, top, valid, thread);
        keys.copy<kSpareThreads>(to + kKeyBytes, keys.pages.v, tile, top, valid, thread);
        ptx::cp_async_commit();
        ptx::cp_async_wait<1>();
        hand_over();
        pending = state.stage;
      }
    });
    ptx::cp_async_wait<0>();
    hand_over();
  }
};

}  // namespace gpt2::paged
