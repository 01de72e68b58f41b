// What every GEMM rung shares: the arguments, the epilogue, and the three block stages that are made of GEMMs. A rung
// defines `launch_gemm`.
#pragma once

#include <gpt2block.h>

// Neighbouring elements, aligned so that one instruction moves up to 16 bytes of them.
template <int kCount>
struct alignas(kCount * sizeof(Storage) < 16 ? kCount * sizeof(Storage) : 16) Vec {
  Storage at[kCount];

  __device__ static Vec load(const Storage* from) { return *reinterpret_cast<const Vec*>(from); }
  __device__ void store(Storage* to) const { *reinterpret_cast<Vec*>(to) = *this; }
};

struct Corner {
  int64_t top;
  int left;
};

// out = x · weight + bias, and then GELU or a residual. All are dense and row-major.
struct GemmArgs {
  const Storage *x, *weight, *bias;  // (rows, k_size), (k_size, columns), (columns)
  const Storage* residual;           // null, or like `out`
  Storage* out;                      // (rows, columns)
  int64_t rows;
  int k_size, columns;
  bool gelu;

  // The grid has a CTA for each tile of the output. It is one-dimensional, since only x goes past 65,535.
  unsigned tiles(int height, int width) const { return (rows + height - 1) / height * ((columns + width - 1) / width); }

  // Where this CTA's tile starts.
  __device__ Corner corner(int height, int width) const {
    const unsigned across = (columns + width - 1) / width;
    return {int64_t(blockIdx.x / across) * height, int(blockIdx.x % across) * width};
  }

  // The operands, kCount neighbours at a time. Past an edge they are zero, which adds nothing to a sum.
  template <int kCount = 1>
  __device__ Vec<kCount> read_x(int64_t row, int k) const {
    return row < rows && k < k_size ? Vec<kCount>::load(x + row * k_size + k) : Vec<kCount>{};
  }

  template <int kCount = 1>
  __device__ Vec<kCount> read_weight(int k, int column) const {
    return k < k_size && column < columns ? Vec<kCount>::load(weight + int64_t(k) * columns + column) : Vec<kCount>{};
  }

  __device__ __forceinline__ float activate(float value) const {
    if (gelu) value *= 0.5f + 0.5f * tanhf(0.7978845608f * (value + 0.044715f * value * value * value));
    return value;
  }

  // Turns kCount neighbouring accumulators into outputs, unless they lie past an edge.
  template <int kCount = 1>
  __device__ __forceinline__ void finish(int64_t row, int column, const float* acc) const {
    if (row >= rows || column >= columns) return;
    const int64_t offset = row * columns + column;
    const auto biases = Vec<kCount>::load(bias + column);
    const auto residuals = residual ? Vec<kCount>::load(residual + offset) : Vec<kCount>{};
    Vec<kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float value = activate(acc[i] + float(biases.at[i]));
      result.at[i] = Storage(value + float(residuals.at[i]));
    }
    result.store(out + offset);
  }
};

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream);

static cudaError_t linear(const LinearArgs& a) {
  return launch_gemm({a.x, a.weight, a.bias, a.residual, a.out, a.rows, int(a.in_features), int(a.out_features), false},
                     a.call.stream);
}

extern "C" int qkv(const LinearArgs* args) { return linear(*args); }

extern "C" int proj(const LinearArgs* args) { return linear(*args); }

extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return args->rows * args->inner * sizeof(Storage); }

extern "C" int mlp(const MlpArgs* args) {
  const MlpArgs& a = *args;
  Storage* hidden = static_cast<Storage*>(a.call.workspace);
  const GemmArgs up = {a.x, a.fc_weight, a.fc_bias, nullptr, hidden, a.rows, int(a.width), int(a.inner), true};
  const GemmArgs down = {hidden, a.out_weight, a.out_bias,   a.residual, a.out,
                         a.rows, int(a.inner), int(a.width), false};
  const cudaError_t status = launch_gemm(up, a.call.stream);
  return status ? status : launch_gemm(down, a.call.stream);
}
