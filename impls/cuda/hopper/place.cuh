// Where one thread's accumulators lie in a GEMM's output, and its accesses to global memory.
//
// The accesses are predicated instructions. Written with `if`, each becomes a branch, which puts the loads one after
// another and holds every store back until all the arithmetic is done.
#pragma once

#include "gemm_tile.cuh"

namespace gpt2::hopper {

template <class Tile>
struct Place {
  int first_row, first_column, rows, columns;
  int rank;  // among the CTAs that split the tile's sum

  // `top` and `left` are where the warpgroup's share of the tile starts.
  __device__ __forceinline__ Place(int top, int left, int rank, int rows, int columns)
      : first_row(top + threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4),
        first_column(left + threadIdx.x % 4 * 8),
        rows(rows),
        columns(columns),
        rank(rank) {}

  // The CTAs of a split tile each finish every kSplit-th octet.
  __device__ __forceinline__ static int number(int line, int group) { return group * Tile::kLines + line; }
  __device__ __forceinline__ bool owns(int line, int group) const {
    return Tile::kSplit == 1 || number(line, group) % Tile::kSplit == rank;
  }

  __device__ __forceinline__ int row(int line) const { return first_row + line / 2 * kMmaRows + line % 2 * 8; }
  __device__ __forceinline__ bool has(int group) const { return group * kGroup < columns - first_column; }
  __device__ __forceinline__ bool inside(int line, int group) const {
    return (row(line) < rows) & has(group) & owns(line, group);
  }

  // Zeros outside the matrix.
  template <class T>
  __device__ __forceinline__ Octet<T> load(const T* matrix, int line, int group) const {
    return load_if(inside(line, group), matrix + offset(line) + group * kGroup);
  }

  template <class T>
  __device__ __forceinline__ void store(T* matrix, int line, int group, const Octet<T>& octet) const {
    const auto* to = reinterpret_cast<const uint32_t*>(matrix + offset(line) + group * kGroup);
#pragma unroll
    for (int i = 0; i < sizeof(octet) / 4; i += 4) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                       int(inside(line, group))),
                   "l"(to + i), "r"(octet.words[i]), "r"(octet.words[i + 1]), "r"(octet.words[i + 2]),
                   "r"(octet.words[i + 3])
                   : "memory");
    }
  }

  // Eight entries of a vector with one for each column. A group past its end repeats the thread's first.
  __device__ __forceinline__ void read(const float* vector, int group, float (&values)[8]) const {
    const float* from = vector + first_column + (has(group) ? group * kGroup : 0);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      asm("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
          : "=f"(values[i]), "=f"(values[i + 1]), "=f"(values[i + 2]), "=f"(values[i + 3])
          : "l"(from + i));
    }
  }

 private:
  __device__ __forceinline__ int64_t offset(int line) const { return int64_t(row(line)) * columns + first_column; }

  template <class T>
  __device__ __forceinline__ static Octet<T> load_if(bool wanted, const T* from) {
    Octet<T> octet = {};
#pragma unroll
    for (int i = 0; i < sizeof(octet) / 4; i += 4) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
                   : "+r"(octet.words[i]), "+r"(octet.words[i + 1]), "+r"(octet.words[i + 2]), "+r"(octet.words[i + 3])
                   : "r"(int(wanted)), "l"(reinterpret_cast<const uint32_t*>(from) + i));
    }
    return octet;
  }
};

}  // namespace gpt2::hopper
