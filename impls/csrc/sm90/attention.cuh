// Hopper flash attention in the manner of FlashAttention-3: persistent, one CTA an SM, a producer warp feeding two
// consumer warpgroups.
//
// A tile is 128 queries of one head. With many tiles a CTA takes one, and its warpgroups take 64 queries each. With
// few, the longest tile sets the time, so a cluster of two takes it: each CTA has 64 queries, its warpgroups take
// alternate blocks of keys (split-KV), and multicast keeps the traffic from L2 the same.
#pragma once

#include <algorithm>

#include "../common/attention/output.cuh"
#include "attention_combine.cuh"
#include "kernel.cuh"

namespace gpt2::sm90 {

template <int kCtas>
struct AttentionTile {
  static constexpr int kCluster = kCtas;
  static constexpr int kKvSplits = kCtas;
  static constexpr int kQueryBlocks = kConsumers / kKvSplits;
  static constexpr int kTileBytes = kQueryBlocks * kQueryBytes * kHeadSlices;
};

template <class Tile, int kBufferBytes>
struct AttentionControl {
  using QueryPipeline = Pipeline<kQueryStages, Tile::kTileBytes>;
  // Each KV split holds two stages and wants a third in flight. With a multiple of kKvSplits, a stage stays with one
  // split throughout a tile.
  static constexpr int kStages =
      std::min(6, (kBufferBytes - QueryPipeline::kEnd) / (2 * kKeyBytes) / Tile::kKvSplits * Tile::kKvSplits);
  using MainPipeline = Pipeline<kStages, 2 * kKeyBytes, QueryPipeline::kEnd>;

  std::conditional_t<(Tile::kKvSplits > 1), SplitKvCombine, char> combine;
  QueryPipeline queries;
  MainPipeline pipeline;

  __device__ __forceinline__ void init() {
    queries.init(4 * kConsumers);
    pipeline.init(4 * Tile::kQueryBlocks * Tile::kCluster);
  }
};

// Attention as an Op: a kernel argument, with the tile loops of the producer and of the consumers.
template <class TileShape, class Keys = AllKeys>
struct Attention : AttentionProblem<TileShape::kCluster, Keys> {
  using Tile = TileShape;
  template <int kBufferBytes>
  using Control = AttentionControl<Tile, kBufferBytes>;
  using Problem = AttentionProblem<Tile::kCluster, Keys>;
  using Problem::for_each_tile, Problem::keys, Problem::params;

  __device__ __forceinline__ void run() const { run_op(*this); }

  // Returns when the consumers have released every stage of both pipelines.
  template <class Control, class Dependency>
  __device__ __forceinline__ void produce(Control& control, const Dependency& dependency) const {
    typename Control::MainPipeline::State kv_state;
    typename Control::QueryPipeline::State q_state;
    for_each_tile(dependency.template worker_id<Tile::kCluster>(), [&](QueryTile tile, int rank) {
      ptx::Mbarrier& full = control.queries.producer_acquire(q_state, Tile::kTileBytes);
      const int first = tile.batch * params.seq;
      dependency.wait_for_rows(first, first + min(params.seq, (params.last_block(tile) + 1) * kKeyBlock));
      load_head(control.queries.address(q_state), full, params.q, tile.batch, tile.head, tile.row);
      q_state.advance();
      if constexpr (Keys::kProducerLoads) {
        load_keys<Tile::kCluster>(control.pipeline, kv_state, keys, keys.blocks(params, tile), tile, rank);
      }
    });
    dependency.on_loads_issued();
    if constexpr (Keys::kProducerLoads) control.pipeline.producer_tail(kv_state);
    control.queries.producer_tail(q_state);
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
      if constexpr (Tile::kKvSplits > 1) {
        if (kv_split) {
          control.combine.send(output);
          timer.stop(first + tile.row, tile.head * kHeadDim);
          return;
        }
        control.combine.receive(output);
      }
      store_output<ConsumerLayout>(output.acc, output.softmax.row_sum, params, tile, blocks);
      dependency.signal_rows(first + tile.row, first + min(tile.row + kWgmmaM, params.seq));
      timer.stop(first + tile.row, tile.head * kHeadDim);
    });
    if (Tile::kKvSplits == 1 && !query_block) SoftmaxPingPong::wait_turn();
  }
};

}  // namespace gpt2::sm90
