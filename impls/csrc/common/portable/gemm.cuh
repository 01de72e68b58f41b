// What the simt and sm80 GEMMs share: the parameters, the epilogues, the choice of tile, and qkv, proj and mlp in terms
// of them.
#pragma once

#include <algorithm>

#include "../launch.cuh"
#include "copy.cuh"
#include "order.cuh"

namespace gpt2::portable {

// out = epilogue(x · weight), all dense and row-major. `k` and `columns` are multiples of 16 bytes.
template <class In, class Out>
struct GemmParams {
  const In *x, *weight;
  Out* out;
  int64_t rows;
  int k, columns;
};

// An epilogue stores activate(accumulator + addend). The two halves are apart so that a kernel can have many loads in
// flight before its first store: the compiler will not move a load above a store that might alias it.
template <class T>
struct Bias {
  const T* bias;

  // For the elements from `offset` on in the output, the first of which is in `column`.
  template <int kCount>
  __device__ __forceinline__ void addend(int64_t offset, int column, float (&values)[kCount]) const {
    load(bias + column, values);
  }

  template <class Out>
  __device__ __forceinline__ static float activate(float value) {
    return value;
  }
};

template <class T>
struct BiasGelu : Bias<T> {
  template <class Out>
  __device__ __forceinline__ static float activate(float value) {
    return gelu<std::is_same_v<Out, float>>(value);
  }
};

template <class T>
struct BiasResidual : Bias<T> {
  const T* residual;

  template <int kCount>
  __device__ __forceinline__ void addend(int64_t offset, int column, float (&values)[kCount]) const {
    float residuals[kCount];
    load(this->bias + column, values);
    load(residual + offset, residuals);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += residuals[i];
  }
};

// This CTA's tile of a GEMM: the operands that it reads, and the output that it writes.
template <class Tile, class In, class Out>
struct OutputTile {
  static constexpr int kGroupM = 8;
  MatrixView<In> x, weight;  // x.rows and weight.columns are the part of the tile that lies inside the output
  Out* out;
  int64_t top;
  int left;

  __device__ __forceinline__ explicit OutputTile(const GemmParams<In, Out>& params) : out(params.out) {
    const Coord cell =
        grouped_coord(blockIdx.x, ceil_div(params.rows, Tile::kM), ceil_div(params.columns, Tile::kN), kGroupM);
    top = int64_t(cell.row) * Tile::kM;
    left = cell.column * Tile::kN;
    x = {params.x + top * params.k, params.k, int(min(params.rows - top, int64_t(Tile::kM))), params.k};
    weight = {params.weight + left, params.columns, params.k, params.columns - left};
  }

  // Runs the epilogue on kVecs vectors of kCount accumulators. Vector `i` starts at `coord_of(i)` in the tile, which
  // may be outside the output.
  template <class Epilogue, class CoordOf, int kVecs, int kCount>
  __device__ __forceinline__ void finish(const Epilogue& epilogue, float (&vecs)[kVecs][kCount],
                                         CoordOf coord_of) const {
    const auto offset = [&](Coord at) { return (top + at.row) * weight.stride + left + at.column; };
    float addends[kVecs][kCount];
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {  // clamped, because loads behind branches would wait for each other
      const Coord at = {min(coord_of(i).row, x.rows - 1), min(coord_of(i).column, weight.columns - kCount)};
      epilogue.addend(offset(at), left + at.column, addends[i]);
    }
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) vecs[i][j] = Epilogue::template activate<Out>(vecs[i][j] + addends[i][j]);
      if (const Coord at = coord_of(i); at.row < x.rows && at.column < weight.columns) store(out + offset(at), vecs[i]);
    }
  }
};

template <class Tile>
int64_t tile_count(int64_t rows, int columns) {
  return ceil_div(rows, Tile::kM) * ceil_div(columns, Tile::kN);
}

// The work of the busiest SM. A tile costs its area in arithmetic and its edges in loads, so large tiles win until
// they leave SMs idle.
template <class Tile>
int64_t cost(int64_t rows, int columns) {
  const int per_tile = Tile::kM * Tile::kN + Tile::kLoadCost * (Tile::kM + Tile::kN);
  return ceil_div(tile_count<Tile>(rows, columns), std::max(sm_count(), 1)) * per_tile;
}

// A GEMM that launches the cheapest of its tiles, the earlier on a tie.
template <class Tile, class... Others>
struct CheapestTile {
  template <class In, class Out, class Epilogue>
  static cudaError_t run(const GemmParams<In, Out>& params, const Epilogue& epilogue, cudaStream_t stream) {
    if (params.k % kPerChunk<In> || params.columns % kPerChunk<In>) return cudaErrorInvalidValue;
    if (params.rows == 0) return cudaSuccess;
    if constexpr (sizeof...(Others) > 0) {
      if (((cost<Others>(params.rows, params.columns) < cost<Tile>(params.rows, params.columns)) || ...)) {
        return CheapestTile<Others...>::run(params, epilogue, stream);
      }
    }
    return Tile::run(params, epilogue,
                     Launch{unsigned(tile_count<Tile>(params.rows, params.columns)), Tile::kThreads, stream});
  }
};

inline GemmParams<Storage, Storage> gemm_params_of(const LinearArgs& a) {
  return {a.x, a.weight, a.out, a.rows, int(a.in_features), int(a.out_features)};
}

template <class Gemm>
cudaError_t run_qkv(const LinearArgs& a) {
  return Gemm::run(gemm_params_of(a), Bias<Storage>{a.bias}, a.call.stream);
}

template <class Gemm>
cudaError_t run_proj(const LinearArgs& a) {
  return Gemm::run(gemm_params_of(a), BiasResidual<Storage>{{a.bias}, a.residual}, a.call.stream);
}

inline size_t hidden_bytes(const MlpArgs& a) { return a.rows * a.inner * sizeof(Storage); }

template <class Gemm>
cudaError_t run_mlp(const MlpArgs& a) {
  Storage* hidden = static_cast<Storage*>(a.call.workspace);
  const GemmParams<Storage, Storage> up = {a.x, a.fc_weight, hidden, a.rows, int(a.width), int(a.inner)};
  const GemmParams<Storage, Storage> down = {hidden, a.out_weight, a.out, a.rows, int(a.inner), int(a.width)};
  GPT2_TRY(Gemm::run(up, BiasGelu<Storage>{{a.fc_bias}}, a.call.stream));
  return Gemm::run(down, BiasResidual<Storage>{{a.out_bias}, a.residual}, a.call.stream);
}

}  // namespace gpt2::portable
