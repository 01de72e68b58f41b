// The GEMM's epilogues: what happens to a tile's accumulators before and after the main loop.
//
// A bias is the accumulators' initial value. What earlier kernels wrote (the residual, a row's moments) is fetched
// during the main loop, if the tile leaves registers for it. Otherwise the moments go into the initial value too, where
// ping-pong hides the fetch under the other team's main loop, and the residual comes through the pipeline
// (sm90/residual.cuh). Where the products accumulate in tensor memory, the initial value is made while the tensor cores
// work (Tile::kInitOverlapsMainloop), so everything goes into it.
//
// An epilogue is a struct of kernel arguments with a nested `Thread<Tile>`, one thread's state for one tile:
//   constructor        may read weights, and anything else only after pdl_wait
//   init(...)          gives a vector of eight accumulators its initial value
//   fetch()            runs once the first operands have arrived, so all that they depend on is ready
//   on_input(...)      if kReadsInput, sees the activations of this warp's rows, 16 along K at a time
//   after_products(...) gets the sums of this CTA's products and their initial values
//   after_mainloop()   runs once the residual and split-K's other sums are added to those
//   finish(...)        turns a vector of accumulators into outputs, and stores them
//   after_tile(...)    runs after the last vector
//
// For the GEMMs of few_rows/ it also has a `Pair`, one thread's state for two neighbouring accumulators of one row:
//   constructor        may read weights
//   fetch(wanted)      runs after pdl_wait
//   finish(...)        makes the outputs from the accumulators and, if kNeedsMoments, the row's moments. It stores them
#pragma once

#include "epilogue_math.cuh"
#include "fragment.cuh"

namespace gpt2 {

// Defaults for the hooks that most epilogues leave empty.
struct DefaultHooks {
  using PipelinedElement = void;  // the type of a residual that comes through the pipeline
  static constexpr bool kReadsInput = false;

  __device__ __forceinline__ void fetch() {}
  template <class Acc>
  __device__ __forceinline__ void after_products(Acc&) {}
  __device__ __forceinline__ void after_mainloop() {}
  template <class Acc>
  __device__ __forceinline__ void after_tile(Acc&) {}
};

template <bool kGelu, class Tile>
__device__ __forceinline__ void activate_and_store(Operand* out, const Fragment<Tile>& fragment, int row, int group,
                                                   float (&values)[8]) {
  activate<kGelu>(values);
  fragment.store(out, row, group, Vec8<Operand>::pack(values));
}

// Where a `Pair` lies in a matrix that has a column for each accumulator. The address is ready before the PDL wait.
template <class Element>
struct PairAddress {
  Element* at;

  __device__ __forceinline__ PairAddress(Element* matrix, const PackedLinear& layer, int row, int column)
      : at(matrix + (int64_t(row) * layer.out + column)) {
    ptx::materialise(at);
  }

  __device__ __forceinline__ void store(float2 pair) const { ptx::store_word(at, pack_pair<Element>(pair.x, pair.y)); }
};

// out = x W + b, through GELU or not.
template <bool kGelu>
struct Bias {
  Operand* out;
  const float* bias;

  template <class Tile>
  struct Thread : DefaultHooks {
    static_assert(Tile::kSplitK == 1);
    const Bias& args;
    const Fragment<Tile> fragment;

    __device__ __forceinline__ Thread(const Bias& args, const PackedLinear&, Fragment<Tile> fragment)
        : args(args), fragment(fragment) {}

    __device__ __forceinline__ void init(int, int group, float (&values)[8]) {
      fragment.read(args.bias, group, values);
    }

    __device__ __forceinline__ void finish(int row, int group, float (&values)[8]) {
      activate_and_store<kGelu>(args.out, fragment, row, group, values);
    }
  };

  struct Pair {
    static constexpr bool kNeedsMoments = false;
    float2 bias;
    PairAddress<Operand> out;

    __device__ __forceinline__ Pair(const Bias& args, const PackedLinear& layer, int row, int column)
        : bias(*reinterpret_cast<const float2*>(args.bias + column)), out(args.out, layer, row, column) {}

    __device__ __forceinline__ void fetch(bool) {}

    __device__ __forceinline__ void finish(float2 acc, Moments) const {
      out.store(activated<kGelu>({acc.x + bias.x, acc.y + bias.y}));
    }
  };
};

// A row's moments come in parts: one for each tile along N and each split of K.
template <class Tile>
int moment_parts(int columns) {
  return ceil_div(columns, Tile::kColumns) * Tile::kSplitK;
}

// out = residual + x W + b. If `moments` is set, it also writes the moments of each row of `out` for the next
// LayerNorm.
template <class Element>
struct Residual {
  Element* out;
  const Element* residual;
  Moments* moments = nullptr;  // (parts, rows)

  __device__ __forceinline__ static void add(const Vec8<Element>& vec, float (&values)[8]) {
    float residual[8];
    vec.unpack(residual);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += residual[i];
  }

  template <class Tile>
  struct Thread : DefaultHooks {
    static constexpr int kBytes = Tile::kThreadRows * Tile::kGroups * sizeof(Vec8<Element>);
    static constexpr int kMaxBytesInRegisters = 96;
    static constexpr bool kInInit = Tile::kInitOverlapsMainloop;
    static constexpr bool kPipelinesResidual = !kInInit && Tile::kSplitK == 1 && kBytes > kMaxBytesInRegisters;
    static constexpr bool kFetches = !kInInit && !kPipelinesResidual;
    using PipelinedElement = std::conditional_t<kPipelinesResidual, Element, void>;
    const Residual& args;
    const PackedLinear& layer;
    const Fragment<Tile> fragment;
    Vec8<Element> fetched[Tile::kThreadRows][Tile::kGroups];

    __device__ __forceinline__ Thread(const Residual& args, const PackedLinear& layer, Fragment<Tile> fragment)
        : args(args), layer(layer), fragment(fragment) {}

    __device__ __forceinline__ void init(int row, int group, float (&values)[8]) {
      fragment.read(layer.bias(), group, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = fragment.owns(row, group) ? values[i] : 0;
      if constexpr (kInInit) add(fragment.load(args.residual, row, group), values);
    }

    __device__ __forceinline__ void fetch() {
      if constexpr (kFetches) {
#pragma unroll
        for (int i = 0; i < Tile::kThreadRows * Tile::kGroups; ++i) {
          fetched[i % Tile::kThreadRows][i / Tile::kThreadRows] =
              fragment.load(args.residual, i % Tile::kThreadRows, i / Tile::kThreadRows);
        }
      }
    }

    __device__ __forceinline__ void finish(int row, int group, float (&values)[8]) {
      if constexpr (kFetches) add(fetched[row][group], values);
      fragment.store(args.out, row, group, Vec8<Element>::pack(values));
    }

    __device__ __forceinline__ void after_tile(Accumulator<Tile>& acc) {
      if (!args.moments) return;
      Moments moments[Tile::kThreadRows] = {};
      acc.for_each_vec([&](int row, int group, float (&values)[8]) {
        if (!fragment.has(group) || !fragment.owns(row, group)) return;
        float stored[8];
        Vec8<Element>::pack(values).unpack(stored);
        moments[row].add(stored);
      });
      const int part = fragment.first_column / Tile::kColumns * Tile::kSplitK + fragment.rank % Tile::kSplitK;
#pragma unroll
      for (int row = 0; row < Tile::kThreadRows; ++row) {
        const Moments total = moments[row].template across_lanes<4>();
        if (threadIdx.x % 4 == 0 && fragment.global_row(row) < fragment.rows) {
          args.moments[int64_t(part) * fragment.rows + fragment.global_row(row)] = total;
        }
      }
    }
  };

  // It writes no moments.
  struct Pair {
    static constexpr bool kNeedsMoments = false;
    float2 bias;
    PairAddress<const Element> residual;
    PairAddress<Element> out;
    uint32_t fetched = 0;

    __device__ __forceinline__ Pair(const Residual& args, const PackedLinear& layer, int row, int column)
        : bias(*reinterpret_cast<const float2*>(layer.bias() + column)),
          residual(args.residual, layer, row, column),
          out(args.out, layer, row, column) {}

    __device__ __forceinline__ void fetch(bool wanted) { ptx::load_word_if(wanted, fetched, residual.at); }

    __device__ __forceinline__ void finish(float2 acc, Moments) const {
      const float2 added = unpack_pair<Element>(fetched);
      out.store({acc.x + (bias.x + added.x), acc.y + (bias.y + added.y)});
    }
  };
};

}  // namespace gpt2
