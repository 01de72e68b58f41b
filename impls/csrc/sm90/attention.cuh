// Hopper flash attention: persistent, one CTA an SM, a producer warp feeding two consumer warpgroups.
//
// A tile is 128 queries of one head. With many tiles a CTA takes one, and its warpgroups take 64 queries each. With
// few, the longest tile sets the time, so a cluster of two takes it: each CTA has 64 queries, its warpgroups take
// alternate blocks of keys, and multicast keeps the traffic from L2 the same.
#pragma once

#include <algorithm>

#include "../common/scheduler.cuh"
#include "attention_combine.cuh"

namespace gpt2::sm90 {

template <int kCtas>
struct AttentionTile {
  static constexpr int kCluster = kCtas, kWays = kCtas, kBands = kConsumers / kWays;
  static_assert(kCtas == 1 || kCtas == 2);
};

template <class Tile, int kArenaBytes>
struct AttentionControl {
  using Queries = Ring<2, Tile::kBands * kQueryBytes>;
  // Each way holds two stages and wants a third on its way. An even number keeps a stage with one way within a tile.
  static constexpr int kStages =
      std::min(6, (kArenaBytes - Queries::kEnd) / (2 * kKeyBytes) / Tile::kWays * Tile::kWays);
  using Stages = Ring<kStages, 2 * kKeyBytes, Queries::kEnd>;

  Handover handover;
  Queries queries;
  Stages ring;

  __device__ __forceinline__ void init() { queries.init(4 * kConsumers), ring.init(4 * Tile::kBands * Tile::kCluster); }
};

// The attention stage, as a kernel argument, with the loops that its two roles run.
template <class TileShape>
struct Attention {
  using Tile = TileShape;
  template <int kArenaBytes>
  using Control = AttentionControl<Tile, kArenaBytes>;

  Heads heads;
  int group, groups;  // how many heads' sequences are dealt out together, and how many such groups there are

  cudaError_t describe(const AttentionArgs& args) {
    if (args.head_dim != kHeadDim || !(args.scale > 0)) return cudaErrorInvalidValue;
    heads = {
        {}, {}, {}, args.out, int(args.batch), int(args.seq), int(args.heads), args.causal != 0, args.scale * kLog2e};
    // Where L2 cannot hold all the keys and values, the card takes a group at a time. A group that divides the SMs
    // keeps the deal even.
    constexpr int64_t kCachedKeys = 1 << 18, kLong = 1400;
    const int sequences = args.batch * args.heads;
    group = sequences * args.seq > kCachedKeys ? std::max(sm_count() / (args.seq > kLong ? 4 : 2), 1) : sequences;
    groups = std::max(sequences / group, 1);
    const auto map = [&](CUtensorMap& map, const HeadsView& view, cuuint32_t box_rows) {
      using Size = cuuint64_t;
      constexpr Size kBytes = sizeof(Operand);
      return encode_map(map, view.data, {kHeadDim, Size(args.seq), Size(args.heads), Size(args.batch)},
                        {view.seq_stride * kBytes, view.head_stride * kBytes, view.batch_stride * kBytes},
                        {kHeadDim, box_rows, 1, 1});
    };
    GPT2_TRY(map(heads.q, args.q, Tile::kBands * kMmaRows));
    GPT2_TRY(map(heads.k, args.k, kKeyBlock));
    return map(heads.v, args.v, kKeyBlock);
  }

  int ctas() const { return heads.batch * heads.heads * ceil_div(heads.seq, kKeyBlock) * Tile::kCluster; }

  __device__ __forceinline__ void prefetch_maps() const {
    ptx::prefetch_map(heads.q), ptx::prefetch_map(heads.k), ptx::prefetch_map(heads.v);
  }

  // Calls visit(tile, rank) with this CTA's share of each of its tiles. A group's are dealt out longest first, back and
  // forth across the clusters, which evens out causal work without a counter in memory.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Seat seat, Visit visit) const {
    const unsigned sequences = heads.batch * heads.heads, down = ceil_div(heads.seq, kKeyBlock);
#pragma unroll 1
    for (unsigned round = 0;; ++round) {
      const unsigned number = round * seat.count + (round % 2 ? seat.count - 1 - seat.number : seat.number);
      if (number >= sequences * down) return;
      const unsigned top = groups > 1 ? min(number / (group * down), groups - 1) * group : 0;
      const unsigned height = top + 2 * group > sequences ? sequences - top : group;  // the last takes the remainder
      const unsigned within = number - top * down, sequence = top + within % height;
      const int row = (down - 1 - within / height) * kKeyBlock + seat.rank * kMmaRows;
      visit(QueryTile{int(sequence / heads.heads), int(sequence % heads.heads), row}, seat.rank);
    }
  }

  // Returns when the consumers have finished with the rings.
  template <class Control, class Link>
  __device__ __forceinline__ void produce(Control& control, const Link& link) const {
    typename Control::Stages::Cursor keys;
    typename Control::Queries::Cursor queries;
    for_each_tile(link.template seat<Tile::kCluster>(), [&](QueryTile tile, int rank) {
      ptx::Barrier& landed = control.queries.acquire(queries, Tile::kBands * kQueryBytes);
      const int first = tile.batch * heads.seq;
      link.await_operands(first, first + min(heads.seq, (heads.last_block(tile) + 1) * kKeyBlock));
      ptx::load_head_box(control.queries.address(queries), landed, heads.q, tile.batch, tile.head, tile.row);
      queries.advance();
      load_keys<Tile::kCluster>(control.ring, keys, heads, tile, rank);
    });
    link.requested_all();
    control.ring.drain(keys), control.queries.drain(queries);
  }

  template <class Control, class Link>
  __device__ __forceinline__ void consume(Control& control, const Link& link, int consumer) const {
    const int band = Tile::kWays > 1 ? 0 : consumer, way = Tile::kWays > 1 ? consumer : 0;
    typename Control::Stages::Cursor keys;
    typename Control::Queries::Cursor queries;
    if (band) SoftmaxTurns::pass();
    for_each_tile(link.template seat<Tile::kCluster>(), [&](QueryTile tile, int) {
      auto stopwatch = link.stopwatch();
      const int first = tile.batch * heads.seq;
      tile.row += band * kMmaRows;
      const int last_block = heads.last_block(tile);
      auto at = keys;
      if (way) at.advance();
      keys.advance(last_block + 1);

      Attender attender;
      control.queries.await(queries);
      stopwatch.start();
      if (way <= last_block) {
        const uint32_t own_queries = control.queries.address(queries) + band * kQueryBytes;
        attender.attend<Tile::kWays, Tile::kCluster>(control.ring, at, own_queries, heads, tile, last_block - way);
      }
      control.queries.release(queries);
      queries.advance();
      if (way) return control.handover.give(attender), stopwatch.stop(first + tile.row, tile.head * kHeadDim);
      if constexpr (Tile::kWays > 1) control.handover.take(attender);
      attender.store(heads, tile);
      link.publish(first + tile.row, first + min(tile.row + kMmaRows, heads.seq));
      stopwatch.stop(first + tile.row, tile.head * kHeadDim);
    });
    if (Tile::kWays == 1 && !band) SoftmaxTurns::take();
  }
};

}  // namespace gpt2::sm90
