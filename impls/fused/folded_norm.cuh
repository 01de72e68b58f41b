// Epilogues that apply a LayerNorm which `pack` folded into the weights. The GEMM reads the raw residual stream, and
// needs only each row's mean and deviation: either it is given the row's moments, or it takes them itself from the
// activations as they pass through shared memory.
#pragma once

#include "../cuda/hopper/epilogue.cuh"

namespace gpt2::hopper {

struct RowScale {
  float mean, deviation, inverse;

  // From a quad whose four lanes each hold some of the row's moments.
  __device__ __forceinline__ static RowScale from_quad(Moments partial, int width, float eps) {
    // Below kFlat of the squared mean, a variance is rounding noise, and so is x W' - mean * colsum. Such a row is
    // constant and normalises to zero, which a huge deviation gives it.
    constexpr float kFlat = 0x1p-19f, kHugeVariance = 0x1p80f;
    const Moments total = partial.across_lanes<4>();
    const float share = __fdividef(1, width), mean = total.sum * share, variance = total.squares * share - mean * mean;
    const float padded = variance <= kFlat * mean * mean ? kHugeVariance : variance + eps, inverse = rsqrtf(padded);
    return {mean, padded * inverse, inverse};
  }
};

// The moments are in memory, in `parts` pieces a row. Everything but the last division goes into the starting value.
template <bool kGelu>
struct NormFromMoments {
  Operand* out;
  float eps;
  const Moments* moments;  // (parts, rows)
  int parts;

  template <class Tile>
  struct Thread : PlainThread {
    static_assert(Tile::kSplit == 1);
    const NormFromMoments& args;
    const Packed& layer;
    const Place<Tile> place;
    RowScale scales[Tile::kLines];

    __device__ __forceinline__ Thread(const NormFromMoments& args, const Packed& layer, Place<Tile> place)
        : args(args), layer(layer), place(place) {}

    __device__ __forceinline__ void begin() {
      Moments moments[Tile::kLines] = {};
#pragma unroll 2
      for (int part = threadIdx.x % 4; part < args.parts; part += 4) {
#pragma unroll
        for (int line = 0; line < Tile::kLines; ++line) {
          const Moments piece = args.moments[int64_t(part) * place.rows + min(place.row(line), place.rows - 1)];
          moments[line].sum += piece.sum, moments[line].squares += piece.squares;
        }
      }
#pragma unroll
      for (int line = 0; line < Tile::kLines; ++line)
        scales[line] = RowScale::from_quad(moments[line], layer.in, args.eps);
    }

    __device__ __forceinline__ void start(int line, int group, float (&values)[8]) {
      float bias[8], sums[8];
      place.read(layer.bias(), group, bias), place.read(layer.column_sums(), group, sums);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = bias[i] * scales[line].deviation - scales[line].mean * sums[i];
    }

    __device__ __forceinline__ void finish(int line, int group, float (&values)[8]) {
#pragma unroll
      for (float& value : values) value *= scales[line].inverse;
      activate_and_store<kGelu>(args.out, place, line, group, values);
    }
  };
};

// The consumers take the moments while the tensor cores work. Every tile across repeats that, which pays only when
// there are few tiles: it saves a launch. The two vectors wait in registers, so a thread can have 96 accumulators.
template <bool kGelu>
struct NormInLoop {
  Operand* out;
  float eps;

  template <class Tile>
  struct Thread : PlainThread {
    static_assert(Tile::kBands == 1 && Tile::kColumns <= 192 && Tile::kSplit == 1);
    const NormInLoop& args;
    const Place<Tile> place;
    const int width;
    float bias[Tile::kGroups][8], sums[Tile::kGroups][8];
    Moments moments[Tile::kLines] = {};
    RowScale scales[Tile::kLines];

    __device__ __forceinline__ Thread(const NormInLoop& args, const Packed& layer, Place<Tile> place)
        : args(args), place(place), width(layer.in) {
#pragma unroll
      for (int group = 0; group < Tile::kGroups; ++group) {
        place.read(layer.bias(), group, bias[group]), place.read(layer.column_sums(), group, sums[group]);
        pin(bias[group]), pin(sums[group]);
      }
    }

    __device__ __forceinline__ void start(int, int, float (&values)[8]) {
#pragma unroll
      for (float& value : values) value = 0;
    }

    // A quad reads its two rows whole. A sum ignores order, and so the swizzle; odd rows start with their second half
    // so that eight neighbouring lanes cover all the banks.
    __device__ __forceinline__ void watch(uint32_t slab) {
      const int lane = threadIdx.x % kWarp, warp = threadIdx.x % kWarpgroup / kWarp;
      const uint32_t first = slab + (16 * warp + lane / 4) * kSlabRowBytes + lane % 8 * 16;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int line = 0; line < Tile::kLines; ++line) {
          Octet<Operand> chunk;
          asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                       : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
                       : "r"((first ^ half * 64) + line * 8 * kSlabRowBytes));
          float values[8];
          chunk.unpack(values);
          moments[line].add(values);
        }
      }
    }

    __device__ __forceinline__ void settle() {
#pragma unroll
      for (int line = 0; line < Tile::kLines; ++line)
        scales[line] = RowScale::from_quad(moments[line], width, args.eps);
    }

    __device__ __forceinline__ void finish(int line, int group, float (&values)[8]) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = fmaf(fmaf(-scales[line].mean, sums[group][i], values[i]), scales[line].inverse, bias[group][i]);
      }
      activate_and_store<kGelu>(args.out, place, line, group, values);
    }
  };
};

// The moments of whole rows, a warp each, for a LayerNorm whose input no epilogue of ours wrote.
constexpr int kMomentWarps = 8;

static __global__ void __launch_bounds__(kMomentWarps* kWarp)
    row_moments(const Operand* x, Moments* out, int rows, int width) {
  const int row = blockIdx.x * kMomentWarps + threadIdx.x / kWarp, chunks = width / 8;
  release_dependents();
  await_inputs();
  if (row >= rows) return;
  Moments moments = {};
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x % kWarp; first < chunks; first += kInFlight * kWarp) {
    Octet<Operand> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kWarp;
      if (at < chunks) loaded[i] = reinterpret_cast<const Octet<Operand>*>(x)[int64_t(row) * chunks + at];
    }
#pragma unroll
    for (const auto& chunk : loaded) {
      float values[8];
      chunk.unpack(values);
      moments.add(values);
    }
  }
  moments = moments.across_lanes<kWarp>();
  if (threadIdx.x % kWarp == 0) out[row] = moments;
}

inline cudaError_t take_moments(const Operand* x, Moments* out, int rows, int width, cudaStream_t stream) {
  return launch<row_moments>({unsigned(ceil_div(rows, kMomentWarps)), kMomentWarps * kWarp, stream}, x, out, rows,
                             width);
}

}  // namespace gpt2::hopper
