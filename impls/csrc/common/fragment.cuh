// A thread's fragment of a GEMM's output tile: its accumulators, where they lie, and its accesses to global memory.
//
// A warp holds 16 rows at a time, in the layout that both wgmma and tcgen05.ld give: accumulator i of lane l is in row
// l/4 + 8((i/2) mod 2) and column 8(i/4) + 2(l mod 4) + i mod 2. The next warp's rows are Tile::kWarpStride further on.
//
// The accesses are predicated instructions. Written with `if`, each becomes a branch, which serialises the loads and
// holds every store back until all the arithmetic is done.
#pragma once

#include "../ptx/memory.cuh"
#include "../ptx/mma.cuh"
#include "../ptx/warp.cuh"
#include "pack.cuh"
#include "tensor_map.cuh"

namespace gpt2 {

// One thread's accumulators, seen as vectors of eight neighbouring outputs. A vector is named by `row`, one of the
// thread's kThreadRows, and `group`, one of the tile's kGroups groups of 32 columns.
template <class Tile>
struct Accumulator {
  float registers[Tile::kThreadRows / 2][Tile::kColumns / 2];

  // Calls visit(row, group, values) on each vector, which may change the values.
  template <class Visit>
  __device__ __forceinline__ void for_each_vec(Visit visit) {
#pragma unroll
    for (int group = 0; group < Tile::kGroups; ++group) {
#pragma unroll
      for (int row = 0; row < Tile::kThreadRows; ++row) {
        const auto cell = [&](int i) -> float& {
          return registers[row / 2][16 * group + i / 2 * 4 + row % 2 * 2 + i % 2];
        };
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = cell(i);
        visit(row, group, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) cell(i) = values[i];
      }
    }
  }

  __device__ __forceinline__ void fence_operands() {
#pragma unroll
    for (auto& of_two_rows : registers) ptx::fence_operand(of_two_rows);
  }
};

// The activations of this warp's 16 rows, for one of a K block's four steps. `input` is the warpgroup's first row in
// the stage.
template <class Tile>
__device__ __forceinline__ ptx::MmaOperand load_input(uint32_t input, int step) {
  const unsigned lane = threadIdx.x % kWarp, row = threadIdx.x % kWarpgroup / kWarp * Tile::kWarpStride + lane % 16;
  const uint32_t first = input + row * kBoxRowBytes + (lane / 16 ^ lane % 8) * 16;  // under the swizzle
  return ptx::ldmatrix<false>(__cvta_shared_to_generic(first ^ step * 32));
}

template <class Tile>
struct Fragment {
  int first_row, first_column, rows, columns;
  int rank;  // this CTA's rank in its split-K cluster

  // `top` and `left` are where the warpgroup's share of the tile starts.
  __device__ __forceinline__ Fragment(int top, int left, int rank, int rows, int columns)
      : first_row(top + threadIdx.x % kWarpgroup / kWarp * Tile::kWarpStride + threadIdx.x % kWarp / 4),
        first_column(left + threadIdx.x % 4 * 8),
        rows(rows),
        columns(columns),
        rank(rank) {}

  // Under split-K, each CTA runs the epilogue on every kSplitK-th vector.
  __device__ __forceinline__ static int vec_index(int row, int group) { return group * Tile::kThreadRows + row; }
  __device__ __forceinline__ bool owns(int row, int group) const {
    return Tile::kSplitK == 1 || vec_index(row, group) % Tile::kSplitK == rank;
  }

  __device__ __forceinline__ int global_row(int row) const {
    return first_row + row / 2 * 4 * Tile::kWarpStride + row % 2 * 8;
  }
  __device__ __forceinline__ bool has(int group) const { return group * kGroupColumns < columns - first_column; }
  __device__ __forceinline__ bool inside(int row, int group) const {
    return (global_row(row) < rows) & has(group) & owns(row, group);
  }

  // Zeros outside the matrix.
  template <class T>
  __device__ __forceinline__ Vec8<T> load(const T* matrix, int row, int group) const {
    return ptx::load_if(inside(row, group), matrix + offset(row) + group * kGroupColumns);
  }

  template <class T>
  __device__ __forceinline__ void store(T* matrix, int row, int group, const Vec8<T>& vec) const {
    ptx::store_if(inside(row, group), matrix + offset(row) + group * kGroupColumns, vec.words);
  }

  // L2 is slow to take half a sector, so two neighbouring lanes together store the vector of one, and then of the
  // other.
  __device__ __forceinline__ void store(float* matrix, int row, int group, const Vec8<float>& vec) const {
    const bool odd = threadIdx.x % 2;
    uint32_t first[4], second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t low = vec.words[i];
      const uint32_t high = vec.words[4 + i];
      const uint32_t received = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      first[i] = odd ? received : low;
      second[i] = odd ? high : received;
    }
    float* to = matrix + offset(row) + group * kGroupColumns - 4 * odd;
    ptx::store_if(inside(row, group), to, first);
    ptx::store_if(inside(row, group), to + 8, second);
  }

  // Eight entries of an array with one for each column, such as the bias. A group past its end repeats the thread's
  // first.
  __device__ __forceinline__ void read(const float* vector, int group, float (&values)[8]) const {
    const float* from = vector + first_column + (has(group) ? group * kGroupColumns : 0);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      asm("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
          : "=f"(values[i]), "=f"(values[i + 1]), "=f"(values[i + 2]), "=f"(values[i + 3])
          : "l"(from + i));
    }
  }

 private:
  __device__ __forceinline__ int64_t offset(int row) const {
    return int64_t(first_row) * columns + (first_column + (global_row(row) - first_row) * columns);
  }
};

}  // namespace gpt2
