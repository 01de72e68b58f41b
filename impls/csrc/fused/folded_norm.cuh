// The epilogue that applies a LayerNorm which `pack` folded into the weights (common/epilogue_math.cuh has the
// formula). It needs each row's moments, which it either loads from memory or computes from the activations as they
// pass through shared memory.
#pragma once

#include "../common/epilogue.cuh"
#include "../common/tensor_map.cuh"
#include "row_moments.cuh"

namespace gpt2::fused {

// There are two sources of moments. With either, `gather` gives each of the four lanes (a quad) that hold a row's
// accumulators the moments of a different part of that row.

// From global memory, where each row's moments lie in `parts` parts.
struct StoredMoments {
  const Moments* data;  // (parts, rows)
  int parts;

  template <class Tile>
  struct Thread : DefaultHooks {
    // Parts that a lane loads at once: as many as there are registers for, since each further batch costs a trip to L2
    // and the narrow tiles used for few rows write 48. A tile without spare registers fetches before its accumulators
    // are live.
    static constexpr int kInFlight = !Tile::kHasSpareRegisters ? 6 : Tile::kThreadRows * Tile::kGroups <= 6 ? 12 : 4;
    Moments parts[kInFlight][Tile::kThreadRows];

    __device__ __forceinline__ static Moments load_part(const StoredMoments& source, const Fragment<Tile>& fragment,
                                                        int part, int row) {
      // Bypasses L1, which in the megakernel may hold the cache line from before its other rows were written.
      const auto* at =
          reinterpret_cast<const float2*>(source.data) + int64_t(part) * fragment.rows + fragment.global_row(row);
      const float2 pair = part < source.parts && fragment.global_row(row) < fragment.rows ? __ldcg(at) : float2{};
      return {pair.x, pair.y};
    }

    __device__ __forceinline__ void fetch(const StoredMoments& source, const Fragment<Tile>& fragment, int first = 0) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int row = 0; row < Tile::kThreadRows; ++row) {
          parts[i][row] = load_part(source, fragment, first + 4 * i + threadIdx.x % 4, row);
        }
      }
    }

    __device__ __forceinline__ void gather(const StoredMoments& source, const Fragment<Tile>& fragment,
                                           Moments (&moments)[Tile::kThreadRows]) {
#pragma unroll 1
      for (int fetched = 4 * kInFlight;; fetched += 4 * kInFlight) {
#pragma unroll
        for (int i = 0; i < kInFlight * Tile::kThreadRows; ++i) {
          moments[i % Tile::kThreadRows].add(parts[i / Tile::kThreadRows][i % Tile::kThreadRows]);
        }
        if (fetched >= source.parts) return;
        fetch(source, fragment, fetched);
      }
    }
  };
};

// From the activations, while the tensor cores work. That saves a launch, but every tile along N repeats the work, so
// it pays only when there are few tiles.
struct InlineMoments {
  template <class Tile>
  struct Thread {
    static_assert(Tile::kThreadRows == 2 && Tile::kHasSpareRegisters);
    static constexpr bool kReadsInput = true;
    Moments moments[Tile::kThreadRows] = {};

    __device__ __forceinline__ void fetch(const InlineMoments&, const Fragment<Tile>&) {}

    __device__ __forceinline__ void on_input(const ptx::MmaOperand& input) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<Operand>(input.quarters[i]);
        moments[i % 2].add(pair.x);
        moments[i % 2].add(pair.y);
      }
    }

    __device__ __forceinline__ void gather(const InlineMoments&, const Fragment<Tile>&,
                                           Moments (&totals)[Tile::kThreadRows]) const {
#pragma unroll
      for (int row = 0; row < Tile::kThreadRows; ++row) totals[row] = moments[row];
    }
  };
};

// The hooks that every folded norm's Thread has, for its moments. With spare registers they are needed only after the
// main loop. Without, they come before the accumulators are live.
template <class Tile, class Source>
struct MomentHooks : DefaultHooks {
  static_assert(Tile::kSplitK == 1);
  static constexpr bool kAtEnd = Tile::kHasSpareRegisters;
  static constexpr bool kReadsInput = Source::template Thread<Tile>::kReadsInput;
  const Source& source;
  const Fragment<Tile> fragment;
  typename Source::template Thread<Tile> reader;

  __device__ __forceinline__ MomentHooks(const Source& source, Fragment<Tile> fragment)
      : source(source), fragment(fragment) {
    if constexpr (!kAtEnd) {
      ptx::pdl_wait();
      reader.fetch(source, fragment);
    }
  }

  __device__ __forceinline__ void fetch() {
    if constexpr (kAtEnd) reader.fetch(source, fragment);
  }

  __device__ __forceinline__ void on_input(const ptx::MmaOperand& input) { reader.on_input(input); }

  __device__ __forceinline__ void gather(Moments (&moments)[Tile::kThreadRows]) {
    reader.gather(source, fragment, moments);
  }
};

// out = LN(x) W + b, through GELU or not.
template <bool kGelu, class Source>
struct FoldedNorm {
  Operand* out;
  float eps;
  Source source = {};

  // With spare registers, the bias and the column sums are loaded up front. Without, everything but the division by
  // sigma goes into the accumulators' initial value.
  template <class Tile>
  struct Thread : MomentHooks<Tile, Source> {
    using Base = MomentHooks<Tile, Source>;
    using Base::fragment, Base::kAtEnd;
    const FoldedNorm& args;
    const PackedLinear& layer;
    RowNorm norms[Tile::kThreadRows];
    float bias[Tile::kGroups][8], column_sums[Tile::kGroups][8];

    __device__ __forceinline__ Thread(const FoldedNorm& args, const PackedLinear& layer, Fragment<Tile> fragment)
        : Base(args.source, fragment), args(args), layer(layer) {
      if constexpr (kAtEnd) {
#pragma unroll
        for (int group = 0; group < Tile::kGroups; ++group) {
          read_vectors(group);
          ptx::fence_operand(bias[group]);
          ptx::fence_operand(column_sums[group]);
        }
      } else {
        find_norms();
      }
    }

    __device__ __forceinline__ void read_vectors(int group) {
      fragment.read(layer.bias(), group, bias[group]);
      fragment.read(layer.column_sums(), group, column_sums[group]);
    }

    __device__ __forceinline__ void find_norms() {
      Moments moments[Tile::kThreadRows] = {};
      Base::gather(moments);
#pragma unroll
      for (int row = 0; row < Tile::kThreadRows; ++row) {
        norms[row] = RowNorm::from_lanes<4>(moments[row], layer.in, args.eps);
      }
    }

    __device__ __forceinline__ void init(int row, int group, float (&values)[8]) {
      if constexpr (!kAtEnd) read_vectors(group);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = kAtEnd ? 0 : bias[group][i] * norms[row].sigma - norms[row].mean * column_sums[group][i];
      }
    }

    __device__ __forceinline__ void after_mainloop() {
      if constexpr (kAtEnd) find_norms();
    }

    __device__ __forceinline__ void finish(int row, int group, float (&values)[8]) {
      const RowNorm norm = norms[row];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = kAtEnd ? norm.apply(values[i], column_sums[group][i], bias[group][i]) : values[i] * norm.rstd;
      }
      activate_and_store<kGelu>(args.out, fragment, row, group, values);
    }
  };

  // The GEMMs for few rows take the moments themselves, whatever the Source.
  struct Pair {
    static constexpr bool kNeedsMoments = true;
    float2 bias, column_sums;
    float inverse_width, eps;
    PairAddress<Operand> out;

    __device__ __forceinline__ Pair(const FoldedNorm& args, const PackedLinear& layer, int row, int column)
        : bias(*reinterpret_cast<const float2*>(layer.bias() + column)),
          column_sums(*reinterpret_cast<const float2*>(layer.column_sums() + column)),
          eps(args.eps),
          out(args.out, layer, row, column) {
      inverse_width = __fdividef(1, layer.in);
      ptx::materialise(inverse_width);
    }

    __device__ __forceinline__ void fetch(bool) {}

    __device__ __forceinline__ void finish(float2 acc, Moments moments) const {
      const RowNorm norm = RowNorm::from_total(moments, inverse_width, eps);
      out.store(activated<kGelu>({norm.apply(acc.x, column_sums.x, bias.x), norm.apply(acc.y, column_sums.y, bias.y)}));
    }
  };
};

}  // namespace gpt2::fused
