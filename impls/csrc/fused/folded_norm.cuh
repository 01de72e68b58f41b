// Epilogues that apply a LayerNorm which `pack` folded into the weights. The GEMM reads the raw residual stream, and
// needs only each row's mean and deviation: either it is given the row's moments, or it takes them itself from the
// activations as they pass through shared memory.
#pragma once

#include "../sm90/epilogue.cuh"
#include "row_moments.cuh"

namespace gpt2::fused {

using sm90::Place;
using sm90::PlainThread;

// A source gathers each row's moments, spread over the lanes of the quad that has the row.

// From memory, where they lie in `parts` pieces a row.
struct StoredMoments {
  const Moments* data;  // (parts, rows)
  int parts;

  template <class Tile>
  struct Thread : PlainThread {
    // Pieces a lane has in flight: as many as there are registers for, since each further batch costs a trip to L2 and
    // the narrow tiles of few rows leave 48 parts. A tile that is not roomy fetches before its accumulators exist.
    static constexpr int kAhead = !Tile::kRoomy ? 6 : Tile::kLines * Tile::kGroups <= 6 ? 12 : 4;
    Moments pieces[kAhead][Tile::kLines];

    __device__ __forceinline__ static Moments piece(const StoredMoments& source, const Place<Tile>& place, int part,
                                                    int line) {
      // Past L1, which in the single launch may hold the line from before its other rows were written.
      const auto* at = reinterpret_cast<const float2*>(source.data) + int64_t(part) * place.rows + place.row(line);
      const float2 pair = part < source.parts && place.row(line) < place.rows ? __ldcg(at) : float2{};
      return {pair.x, pair.y};
    }

    __device__ __forceinline__ void fetch(const StoredMoments& source, const Place<Tile>& place, int first = 0) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
#pragma unroll
        for (int line = 0; line < Tile::kLines; ++line)
          pieces[i][line] = piece(source, place, first + 4 * i + threadIdx.x % 4, line);
      }
    }

    __device__ __forceinline__ void gather(const StoredMoments& source, const Place<Tile>& place,
                                           Moments (&moments)[Tile::kLines]) {
#pragma unroll 1
      for (int fetched = 4 * kAhead;; fetched += 4 * kAhead) {
#pragma unroll
        for (int i = 0; i < kAhead * Tile::kLines; ++i)
          moments[i % Tile::kLines].add(pieces[i / Tile::kLines][i % Tile::kLines]);
        if (fetched >= source.parts) return;
        fetch(source, place, fetched);
      }
    }
  };
};

// From shared memory, while the tensor cores work. Every tile across repeats that, which pays only when there are few
// tiles: it saves a launch.
struct WatchedMoments {
  template <class Tile>
  struct Thread {
    static_assert(Tile::kBands == 1 && Tile::kRoomy);
    Moments moments[Tile::kLines] = {};

    __device__ __forceinline__ void fetch(const WatchedMoments&, const Place<Tile>&) {}

    // A quad reads its two rows whole. A sum ignores order, and so the swizzle; odd rows start with their second half
    // so that eight neighbouring lanes cover all the banks.
    template <class Retire>
    __device__ __forceinline__ void watch(uint32_t slab, Retire retire) {
      const int lane = threadIdx.x % kWarp, warp = threadIdx.x % kWarpgroup / kWarp;
      const uint32_t first = slab + (16 * warp + lane / 4) * kSlabRowBytes + lane % 8 * 16;
      Octet<Operand> chunks[2 * Tile::kLines];
#pragma unroll
      for (int i = 0; i < 2 * Tile::kLines; ++i)
        chunks[i] = ptx::load_shared((first ^ i / 2 * 64) + i % 2 * 8 * kSlabRowBytes);
      retire(true);  // without the pause, the step's last wgmma and the release come only after the arithmetic below
#pragma unroll
      for (int i = 0; i < 2 * Tile::kLines; ++i) {
        float values[8];
        ptx::fence_operand(chunks[i].words);
        chunks[i].unpack(values);
        moments[i % 2].add(values);
      }
    }

    __device__ __forceinline__ void gather(const WatchedMoments&, const Place<Tile>&,
                                           Moments (&totals)[Tile::kLines]) const {
#pragma unroll
      for (int line = 0; line < Tile::kLines; ++line) totals[line] = moments[line];
    }
  };
};

// out = LN(x) W + b, through GELU or not.
template <bool kGelu, class Source>
struct FoldedNorm {
  Operand* out;
  float eps;
  Source source = {};

  template <class Tile>
  struct Thread : PlainThread {
    static_assert(Tile::kSplit == 1);
    // With room, the two vectors wait in registers and the moments are not needed until the end. Without, everything
    // but the last division goes into the starting value.
    static constexpr bool kAtEnd = Tile::kRoomy;
    const FoldedNorm& args;
    const Packed& layer;
    const Place<Tile> place;
    typename Source::template Thread<Tile> source;
    RowScale scales[Tile::kLines];
    float bias[Tile::kGroups][8], sums[Tile::kGroups][8];

    __device__ __forceinline__ Thread(const FoldedNorm& args, const Packed& layer, Place<Tile> place)
        : args(args), layer(layer), place(place) {
      if constexpr (kAtEnd) {
#pragma unroll
        for (int group = 0; group < Tile::kGroups; ++group)
          read_vectors(group), ptx::fence_operand(bias[group]), ptx::fence_operand(sums[group]);
      } else {
        ptx::await_inputs();
        source.fetch(args.source, place);
        find_scales();
      }
    }

    __device__ __forceinline__ void read_vectors(int group) {
      place.read(layer.bias(), group, bias[group]), place.read(layer.column_sums(), group, sums[group]);
    }

    __device__ __forceinline__ void find_scales() {
      Moments moments[Tile::kLines] = {};
      source.gather(args.source, place, moments);
#pragma unroll
      for (int line = 0; line < Tile::kLines; ++line)
        scales[line] = RowScale::from_lanes<4>(moments[line], layer.in, args.eps);
    }

    __device__ __forceinline__ void start(int line, int group, float (&values)[8]) {
      if constexpr (!kAtEnd) read_vectors(group);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = kAtEnd ? 0 : bias[group][i] * scales[line].deviation - scales[line].mean * sums[group][i];
      }
    }

    __device__ __forceinline__ void fetch() {
      if constexpr (kAtEnd) source.fetch(args.source, place);
    }

    template <class Retire>
    __device__ __forceinline__ void watch(uint32_t slab, Retire retire) {
      source.watch(slab, retire);
    }

    __device__ __forceinline__ void settle() {
      if constexpr (kAtEnd) find_scales();
    }

    __device__ __forceinline__ void finish(int line, int group, float (&values)[8]) {
      const RowScale scale = scales[line];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = kAtEnd ? scale.apply(values[i], sums[group][i], bias[group][i]) : values[i] * scale.inverse;
      }
      sm90::activate_and_store<kGelu>(args.out, place, line, group, values);
    }
  };
};

}  // namespace gpt2::fused
