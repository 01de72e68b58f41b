// Tiles in registers: a thread owns 8 × 8 outputs, so 16 values from shared memory feed 64 multiply-adds.
//
// A CTA of 16 × 8 threads owns 128 × 64 outputs and walks the depth 16 at a time. A thread has every 16th row and
// every 8th column, so that the lanes of a warp read neighbouring banks.

// ==== gemm/stages.cuh ====
// What every GEMM rung shares: the product, its epilogue, and the three stages that are made of products.
// A rung defines `multiply`.

#include <gpt2block.h>

// Neighbouring elements, aligned so that one instruction moves up to 16 bytes of them.
template <int kCount>
struct alignas(kCount * sizeof(Storage) < 16 ? kCount * sizeof(Storage) : 16) Run {
  Storage at[kCount];

  __device__ static Run load(const Storage* from) { return *reinterpret_cast<const Run*>(from); }
  __device__ void store(Storage* to) const { *reinterpret_cast<Run*>(to) = *this; }
};

struct Corner {
  int64_t top;
  int left;
};

// out = x · weight + bias, and then GELU or a residual. All are dense and row-major.
struct Product {
  const Storage *x, *weight, *bias;  // (rows, depth), (depth, columns), (columns)
  const Storage* residual;           // null, or like `out`
  Storage* out;                      // (rows, columns)
  int64_t rows;
  int depth, columns;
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
  __device__ Run<kCount> read_x(int64_t row, int k) const {
    return row < rows && k < depth ? Run<kCount>::load(x + row * depth + k) : Run<kCount>{};
  }

  template <int kCount = 1>
  __device__ Run<kCount> read_weight(int k, int column) const {
    return k < depth && column < columns ? Run<kCount>::load(weight + int64_t(k) * columns + column) : Run<kCount>{};
  }

  __device__ __forceinline__ float activate(float value) const {
    if (gelu) value *= 0.5f + 0.5f * tanhf(0.7978845608f * (value + 0.044715f * value * value * value));
    return value;
  }

  // Turns kCount neighbouring sums into outputs, unless they lie past an edge.
  template <int kCount = 1>
  __device__ __forceinline__ void finish(int64_t row, int column, const float* sums) const {
    if (row >= rows || column >= columns) return;
    const int64_t offset = row * columns + column;
    const auto shift = Run<kCount>::load(bias + column);
    const auto skipped = residual ? Run<kCount>::load(residual + offset) : Run<kCount>{};
    Run<kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float value = activate(sums[i] + float(shift.at[i]));
      result.at[i] = Storage(value + float(skipped.at[i]));
    }
    result.store(out + offset);
  }
};

cudaError_t multiply(const Product& p, cudaStream_t stream);

static cudaError_t linear(const LinearArgs& a) {
  return multiply({a.x, a.weight, a.bias, a.residual, a.out, a.rows, int(a.in_features), int(a.out_features), false},
                  a.call.stream);
}

extern "C" int qkv(const LinearArgs* args) { return linear(*args); }

extern "C" int proj(const LinearArgs* args) { return linear(*args); }

extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return args->rows * args->inner * sizeof(Storage); }

extern "C" int mlp(const MlpArgs* args) {
  const MlpArgs& a = *args;
  Storage* hidden = static_cast<Storage*>(a.call.workspace);
  const Product up = {a.x, a.fc_weight, a.fc_bias, nullptr, hidden, a.rows, int(a.width), int(a.inner), true};
  const Product down = {hidden, a.out_weight, a.out_bias, a.residual, a.out, a.rows, int(a.inner), int(a.width), false};
  const cudaError_t status = multiply(up, a.call.stream);
  return status ? status : multiply(down, a.call.stream);
}
// ==== end of stages.cuh ====

constexpr int kRows = 128, kColumns = 64, kDepth = 16;
constexpr int kOwn = 8, kDown = kRows / kOwn, kAcross = kColumns / kOwn, kThreads = kDown * kAcross;

__global__ void __launch_bounds__(kThreads) register_gemm(const Product p) {
  __shared__ float x[kRows][kDepth + 1];  // the padding puts a column's rows on different banks
  __shared__ float weight[kDepth][kColumns];
  const auto [top, left] = p.corner(kRows, kColumns);
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross;

  float sums[kOwn][kOwn] = {};
  for (int first = 0; first < p.depth; first += kDepth) {
#pragma unroll
    for (int pass = 0; pass < kRows * kDepth; pass += kThreads) {
      const int i = (pass + threadIdx.x) / kDepth, k = threadIdx.x % kDepth;
      x[i][k] = float(p.read_x(top + i, first + k).at[0]);
    }
#pragma unroll
    for (int pass = 0; pass < kDepth * kColumns; pass += kThreads) {
      const int k = (pass + threadIdx.x) / kColumns, j = threadIdx.x % kColumns;
      weight[k][j] = float(p.read_weight(first + k, left + j).at[0]);
    }
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      float a[kOwn], b[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) a[i] = x[row + i * kDown][k], b[i] = weight[k][column + i * kAcross];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
#pragma unroll
        for (int j = 0; j < kOwn; ++j) sums[i][j] += a[i] * b[j];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) p.finish(top + row + i * kDown, left + column + j * kAcross, &sums[i][j]);
  }
}

cudaError_t multiply(const Product& p, cudaStream_t stream) {
  register_gemm<<<p.tiles(kRows, kColumns), kThreads, 0, stream>>>(p);
  return cudaGetLastError();
}
