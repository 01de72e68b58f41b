// Hopper flash attention in the manner of FlashAttention-3: persistent, one CTA an SM, a producer warp feeding two
// consumer warpgroups.
//
// A tile is 128 queries of one head. With many tiles a CTA takes one, and its warpgroups take 64 queries each. With
// few, the longest tile sets the time, so a cluster of two takes it: each CTA has 64 queries, its warpgroups take
// alternate blocks of keys (split-KV), and multicast keeps the traffic from L2 the same.
#pragma once

#include <algorithm>

#include "../common/scheduler.cuh"
#include "attention_combine.cuh"

namespace gpt2::sm90 {

template <int kCtas>
struct AttentionTile {
  static constexpr int kCluster = kCtas;
  static constexpr int kKvSplits = kCtas;
  static constexpr int kQueryBlocks = kConsumers / kKvSplits;
  static_assert(kCtas == 1 || kCtas == 2);
};

template <class Tile, int kBufferBytes>
struct AttentionControl {
  using QueryPipeline = Pipeline<2, Tile::kQueryBlocks * kQueryBytes>;
  // Each KV split holds two stages and wants a third in flight. With a multiple of kKvSplits, a stage stays with one
  // split throughout a tile.
  static constexpr int kStages =
      std::min(6, (kBufferBytes - QueryPipeline::kEnd) / (2 * kKeyBytes) / Tile::kKvSplits * Tile::kKvSplits);
  using MainPipeline = Pipeline<kStages, 2 * kKeyBytes, QueryPipeline::kEnd>;

  SplitKvCombine combine;
  QueryPipeline queries;
  MainPipeline pipeline;

  __device__ __forceinline__ void init() {
    queries.init(4 * kConsumers);
    pipeline.init(4 * Tile::kQueryBlocks * Tile::kCluster);
  }
};

// Attention as an Op: a kernel argument, with the tile loops of the producer and of the consumers.
template <class TileShape, class Keys = AllKeys>
struct Attention : WarpSpecialised {
  using Tile = TileShape;
  template <int kBufferBytes>
  using Control = AttentionControl<Tile, kBufferBytes>;

  Keys keys;
  AttentionParams params;
  int group_size;  // how many (batch, head) sequences are scheduled together
  int group_count;

  cudaError_t describe(const typename Keys::Args& given) {
    const AttentionArgs& args = Keys::attention_of(given);
    if (args.head_dim != kHeadDim || !(args.scale > 0)) return cudaErrorInvalidValue;
    params = {{}, args.out, int(args.batch), int(args.seq), int(args.heads), args.causal != 0, args.scale * kLog2e};
    // Where L2 cannot hold all the keys and values, the card takes a group of sequences at a time. A group size that
    // divides the SM count keeps the load even.
    constexpr int64_t kCachedKeys = 1 << 18;
    constexpr int64_t kLong = 1400;
    const int sequences = args.batch * args.heads;
    group_size = sequences * args.seq > kCachedKeys ? std::max(sm_count() / (args.seq > kLong ? 4 : 2), 1) : sequences;
    group_count = std::max(sequences / group_size, 1);
    GPT2_TRY(heads_map(params.q, args, args.q, args.seq, Tile::kQueryBlocks * kWgmmaM));
    return keys.describe(given);
  }

  int ctas() const { return params.batch * params.heads * ceil_div(params.seq, kKeyBlock) * Tile::kCluster; }

  __device__ __forceinline__ void prefetch_maps() const {
    ptx::prefetch_tensor_map(params.q);
    keys.prefetch_maps();
  }

  // Calls visit(tile, rank) with this CTA's share of each of its tiles. A group's tiles are scheduled longest first, in
  // a zigzag over the workers, which balances causal work without an atomic counter.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(WorkerId worker, Visit visit) const {
    const unsigned sequences = params.batch * params.heads;
    const unsigned tiles_per_sequence = ceil_div(params.seq, kKeyBlock);
#pragma unroll 1
    for (unsigned round = 0;; ++round) {
      const unsigned index = round * worker.count + (round % 2 ? worker.count - 1 - worker.index : worker.index);
      if (index >= sequences * tiles_per_sequence) return;
      const unsigned top =
          group_count > 1 ? min(index / (group_size * tiles_per_sequence), group_count - 1) * group_size : 0;
      // The last group takes the remainder.
      const unsigned height = top + 2 * group_size > sequences ? sequences - top : group_size;
      const unsigned within = index - top * tiles_per_sequence;
      const unsigned sequence = top + within % height;
      const int row = (tiles_per_sequence - 1 - within / height) * kKeyBlock + worker.rank * kWgmmaM;
      visit(QueryTile{int(sequence / params.heads), int(sequence % params.heads), row}, worker.rank);
    }
  }

  // Returns when the consumers have released every stage of both pipelines.
  template <class Control, class Dependency>
  __device__ __forceinline__ void produce(Control& control, const Dependency& dependency) const {
    typename Control::MainPipeline::State kv_state;
    typename Control::QueryPipeline::State q_state;
    for_each_tile(dependency.template worker_id<Tile::kCluster>(), [&](QueryTile tile, int rank) {
      ptx::Mbarrier& full = control.queries.producer_acquire(q_state, Tile::kQueryBlocks * kQueryBytes);
      const int first = tile.batch * params.seq;
      dependency.wait_for_rows(first, first + min(params.seq, (params.last_block(tile) + 1) * kKeyBlock));
      ptx::tma_load_head(control.queries.address(q_state), full, params.q, tile.batch, tile.head, tile.row);
      q_state.advance();
      load_keys<Tile::kCluster>(control.pipeline, kv_state, keys, keys.blocks(params, tile), tile, rank);
    });
    dependency.on_loads_issued();
    control.pipeline.producer_tail(kv_state);
    control.queries.producer_tail(q_state);
  }

  // While the previous kernel still runs, the spare warps prefetch a cache. Then they append the new tokens to it.
  __device__ __forceinline__ void assist(int thread) const {
    if constexpr (Keys::kMayHaveCache) {
      if (!keys.source.past) return;
      const WorkerId worker = PdlDependency{}.worker_id<Tile::kCluster>();
      if (thread == 0 && worker.index < params.batch * params.heads) {
        keys.prefetch_cache(worker.index / params.heads, worker.index % params.heads, worker.rank);
      }
      for_each_tile(worker, [&](QueryTile tile, int) { keys.append(tile, kKeyBlock / Tile::kCluster, thread); });
    }
  }

  template <class Control, class Dependency>
  __device__ __forceinline__ void consume(Control& control, const Dependency& dependency, int consumer) const {
    const int query_block = Tile::kKvSplits > 1 ? 0 : consumer;
    const int kv_split = Tile::kKvSplits > 1 ? consumer : 0;
    typename Control::MainPipeline::State kv_state;
    typename Control::QueryPipeline::State q_state;
    if (query_block) SoftmaxPingPong::pass_turn();
    for_each_tile(dependency.template worker_id<Tile::kCluster>(), [&](QueryTile tile, int) {
      auto timer = dependency.timer();
      const int first = tile.batch * params.seq;
      tile.row += query_block * kWgmmaM;
      const auto blocks = keys.blocks(params, tile);
      auto state = kv_state;
      if (kv_split) state.advance();
      kv_state.advance(blocks.last + 1);

      AttentionAccumulator output;
      control.queries.consumer_wait(q_state);
      timer.start();
      if (kv_split <= blocks.last) {
        const uint32_t own_queries = control.queries.address(q_state) + query_block * kQueryBytes;
        output.mainloop<Tile::kKvSplits, Tile::kCluster>(control.pipeline, state, own_queries, params, tile, blocks,
                                                         blocks.last - kv_split);
      } else if constexpr (Keys::Blocks::kMayBeEmpty) {
        output.softmax.allow_empty();
      }
      control.queries.consumer_release(q_state);
      q_state.advance();
      if (kv_split) {
        control.combine.send(output);
        timer.stop(first + tile.row, tile.head * kHeadDim);
        return;
      }
      if constexpr (Tile::kKvSplits > 1) control.combine.receive(output);
      output.store(params, tile, blocks);
      dependency.signal_rows(first + tile.row, first + min(tile.row + kWgmmaM, params.seq));
      timer.stop(first + tile.row, tile.head * kHeadDim);
    });
    if (Tile::kKvSplits == 1 && !query_block) SoftmaxPingPong::wait_turn();
  }
};

}  // namespace gpt2::sm90
