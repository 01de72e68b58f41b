// What happens to a tile's accumulators before and after its products.
//
// A bias is the accumulators' starting value. What comes from earlier stages (the residual, a row's moments) is fetched
// while the products run, if the tile leaves registers for it. Otherwise the moments go into the starting value too,
// where the fetch hides under the other team's products, and the residual comes through the ring (residual.cuh).
//
// An epilogue is a struct of kernel arguments with a nested `Thread<Tile>`, one thread's state for one tile:
//   constructor   may read weights, and anything else only after await_inputs
//   start(...)    gives an octet its starting value
//   fetch()       once the first operands have landed, and so everything that they came from is ready
//   watch(...)    sees each stage of activations
//   settle()      after the last product
//   finish(...)   turns an octet of sums into outputs, and stores them
//   end(...)      after the last octet
#pragma once

#include "../common/epilogue_math.cuh"
#include "fragment.cuh"

namespace gpt2::sm90 {

// The hooks that most epilogues leave empty.
struct PlainThread {
  using Queued = void;  // the type of a residual that comes through the ring

  __device__ __forceinline__ void fetch() {}
  template <class Retire>
  __device__ __forceinline__ void watch(uint32_t, Retire retire) {
    retire(false);
  }
  __device__ __forceinline__ void settle() {}
  template <class Sums>
  __device__ __forceinline__ void end(Sums&) {}
};

template <bool kGelu, class Tile>
__device__ __forceinline__ void activate_and_store(Operand* out, const Place<Tile>& place, int line, int group,
                                                   float (&values)[8]) {
  activate<kGelu>(values);
  place.store(out, line, group, Octet<Operand>::pack(values));
}

// out = x W + b, through GELU or not.
template <bool kGelu>
struct Bias {
  Operand* out;
  const float* bias;

  template <class Tile>
  struct Thread : PlainThread {
    static_assert(Tile::kSplit == 1);
    const Bias& args;
    const Place<Tile> place;

    __device__ __forceinline__ Thread(const Bias& args, const Packed&, Place<Tile> place) : args(args), place(place) {}

    __device__ __forceinline__ void start(int, int group, float (&values)[8]) { place.read(args.bias, group, values); }

    __device__ __forceinline__ void finish(int line, int group, float (&values)[8]) {
      activate_and_store<kGelu>(args.out, place, line, group, values);
    }
  };
};

// out = residual + x W + b. If asked, it also leaves the moments of each row of `out` for a LayerNorm, in parts.
template <class Stream>
struct Residual {
  Stream* out;
  const Stream* residual;
  Moments* moments = nullptr;  // (parts, rows)

  template <class Tile>
  static int parts(int columns) {
    return ceil_div(columns, Tile::kColumns) * Tile::kSplit;
  }

  template <class Tile>
  struct Thread : PlainThread {
    static constexpr int kBytes = Tile::kLines * Tile::kGroups * sizeof(Octet<Stream>), kMostInRegisters = 96;
    static constexpr bool kQueuesResidual = Tile::kSplit == 1 && kBytes > kMostInRegisters;
    using Queued = std::conditional_t<kQueuesResidual, Stream, void>;
    const Residual& args;
    const Packed& layer;
    const Place<Tile> place;
    Octet<Stream> fetched[Tile::kLines][Tile::kGroups];

    __device__ __forceinline__ Thread(const Residual& args, const Packed& layer, Place<Tile> place)
        : args(args), layer(layer), place(place) {}

    __device__ __forceinline__ void start(int line, int group, float (&values)[8]) {
      place.read(layer.bias(), group, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = place.owns(line, group) ? values[i] : 0;
    }

    __device__ __forceinline__ void fetch() {
      if constexpr (!kQueuesResidual) {
#pragma unroll
        for (int i = 0; i < Tile::kLines * Tile::kGroups; ++i) {
          fetched[i % Tile::kLines][i / Tile::kLines] = place.load(args.residual, i % Tile::kLines, i / Tile::kLines);
        }
      }
    }

    __device__ __forceinline__ void finish(int line, int group, float (&values)[8]) {
      if constexpr (!kQueuesResidual) {
        float residual[8];
        fetched[line][group].unpack(residual);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += residual[i];
      }
      place.store(args.out, line, group, Octet<Stream>::pack(values));
    }

    __device__ __forceinline__ void end(Accumulators<Tile>& sums) {
      if (!args.moments) return;
      Moments moments[Tile::kLines] = {};
      sums.for_each_octet([&](int line, int group, float (&values)[8]) {
        if (!place.has(group) || !place.owns(line, group)) return;
        float stored[8];
        Octet<Stream>::pack(values).unpack(stored);
        moments[line].add(stored);
      });
      const int part = place.first_column / Tile::kColumns * Tile::kSplit + place.rank % Tile::kSplit;
#pragma unroll
      for (int line = 0; line < Tile::kLines; ++line) {
        const Moments total = moments[line].template across_lanes<4>();
        if (threadIdx.x % 4 == 0 && place.row(line) < place.rows)
          args.moments[int64_t(part) * place.rows + place.row(line)] = total;
      }
    }
  };
};

}  // namespace gpt2::sm90
