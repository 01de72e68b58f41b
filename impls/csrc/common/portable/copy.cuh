// Copying tiles from global to shared memory with cp.async, and vectors between registers and memory. A chunk is 16
// bytes.
#pragma once

#include "../../ptx/cp_async.cuh"
#include "../../ptx/memory.cuh"
#include "../math.cuh"

namespace gpt2::portable {

constexpr int kChunkBytes = 16;  // the widest access of one thread

template <class T>
constexpr int kPerChunk = kChunkBytes / sizeof(T);

// The kernel's dynamic shared memory, as a T.
template <class T>
__device__ __forceinline__ T& shared_as() {
  extern __shared__ __align__(128) unsigned char portable_shared[];
  return *reinterpret_cast<T*>(portable_shared);
}

// A row-major matrix in global memory. `columns` and `stride` are multiples of 16 bytes.
template <class T>
struct MatrixView {
  const T* origin;
  int64_t stride;
  int rows, columns;  // zero or less once the view has moved past the edge

  __device__ __forceinline__ MatrixView down(int by) const {
    return {origin + by * stride, stride, rows - by, columns};
  }
  __device__ __forceinline__ MatrixView right(int by) const { return {origin + by, stride, rows, columns - by}; }
};

// The CTA fills `tile` from the top left of `from`. What lies outside the view becomes zero, which adds nothing to an
// accumulator, whereas stale shared memory could hold a NaN.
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

// Eight neighbouring elements of any type, or four floats, from a 16-byte aligned address.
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
