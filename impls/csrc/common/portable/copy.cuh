// Moving tiles from global to shared memory, and runs of floats between registers and global memory.
//
// From sm_80 a tile copy is `cp.async`, which runs behind the arithmetic. Older cards copy through registers. That is
// finished on return, so the same commit, wait and barrier sequence is right on both.
#pragma once

#include "../../ptx/cp_async.cuh"
#include "../../ptx/memory.cuh"
#include "../math.cuh"

namespace gpt2::portable {

constexpr int kChunkBytes = 16;  // the widest access of one thread

template <class T>
constexpr int kPerChunk = kChunkBytes / sizeof(T);

template <class T>
__device__ __forceinline__ T& shared_as() {
  extern __shared__ __align__(128) unsigned char portable_shared[];
  return *reinterpret_cast<T*>(portable_shared);
}

// A row-major matrix in global memory. `columns` and `stride` are whole chunks.
template <class T>
struct MatrixView {
  const T* origin;
  int64_t stride;
  int rows, columns;  // may run out: zero or less

  __device__ __forceinline__ MatrixView down(int by) const {
    return {origin + by * stride, stride, rows - by, columns};
  }
  __device__ __forceinline__ MatrixView right(int by) const { return {origin + by, stride, rows, columns - by}; }
};

// The CTA fills `tile` from the top left of `from`. What lies outside the window becomes zero, which adds nothing to a
// product, where stale shared memory could hold a NaN.
template <int kThreads, class Tile, class T>
__device__ __forceinline__ void copy_tile(Tile& tile, const MatrixView<T>& from) {
  constexpr int kChunks = Tile::kColumns / kPerChunk<T>;
  constexpr int kRowsPerPass = kThreads / kChunks;
  static_assert(kThreads % kChunks == 0 && Tile::kRows % kRowsPerPass == 0,
                "The threads cannot copy this tile in whole passes. Use powers of two, a larger tile or fewer warps.");
  const int top = threadIdx.x / kChunks;
  const int chunk = threadIdx.x % kChunks;
  const bool in_columns = chunk * kPerChunk<T> < from.columns;
  const T* source = from.origin + (top * from.stride + chunk * kPerChunk<T>);
#pragma unroll
  for (int down = 0; down < Tile::kRows; down += kRowsPerPass) {
    ptx::cp_async(tile.chunk(top + down, chunk), source + down * from.stride, in_columns && top + down < from.rows);
  }
}

// Eight neighbouring elements of any type, or four floats, at an address that is a whole chunk.
template <class T>
__device__ __forceinline__ void load(const T* from, float (&values)[8]) {
  Vec8<T>(*reinterpret_cast<const Vec8<T>*>(from)).unpack(values);
}

__device__ __forceinline__ void load(const float* from, float (&values)[4]) {
  const float4 chunk = *reinterpret_cast<const float4*>(from);
  values[0] = chunk.x;
  values[1] = chunk.y;
  values[2] = chunk.z;
  values[3] = chunk.w;
}

// The reverse of `load`, for global memory only.
template <class T>
__device__ __forceinline__ void store(T* to, const float (&values)[8]) {
  const Vec8<T> vec = Vec8<T>::pack(values);
  ptx::store_global(to, vec.words);
  if constexpr (sizeof(vec) > kChunkBytes) ptx::store_global(to + kPerChunk<T>, vec.words + 4);
}

__device__ __forceinline__ void store(float* to, const float (&values)[4]) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __float_as_uint(values[i]);
  ptx::store_global(to, words);
}

}  // namespace gpt2::portable
