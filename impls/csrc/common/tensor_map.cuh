// TMA tensor maps: encoding and caching them on the host, and a matrix that is loaded through them.
//
// Every box has rows of 64 16-bit elements, or 128 bytes, under the 128-byte swizzle that the tensor cores read.
// Elements outside the tensor arrive as zeros.
#pragma once

#include <cuda.h>

#include <array>
#include <cstring>
#include <vector>

#include "../ptx/tma.cuh"
#include "launch.cuh"

namespace gpt2 {

constexpr int kBoxWidth = 64, kBoxRowBytes = 128;
static_assert(kBoxWidth * sizeof(Operand) == kBoxRowBytes, "The tensor maps are written for 16-bit operands.");

// `sizes` and `box` run from the innermost dimension out. `strides`, in bytes, starts at the second.
template <int kRank>
cudaError_t encode_uncached(CUtensorMap& map, const Operand* data, const cuuint64_t (&sizes)[kRank],
                            const cuuint64_t (&strides)[kRank - 1], const cuuint32_t (&box)[kRank]) {
  static const auto encode = [] {  // through the runtime, so that libcuda need not be linked
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<Operand*>(data), sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a new host thread has none until the runtime binds it
    GPT2_TRY(cudaSetDevice(current_device()));
    status = attempt();
  }
  return status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// Cached, because a block needs a dozen maps or more in each call, mostly the same as in the last. A map depends on its
// arguments alone.
template <int kRank>
cudaError_t encode_map(CUtensorMap& map, const Operand* data, const cuuint64_t (&sizes)[kRank],
                       const cuuint64_t (&strides)[kRank - 1], const cuuint32_t (&box)[kRank]) {
  using Key = std::array<uint64_t, 3 * kRank>;
  struct Entry {
    Key key;
    unsigned char map[sizeof(CUtensorMap)];
  };
  constexpr int kSlotBits = 8;
  static thread_local std::vector<Entry> cache(1 << kSlotBits);
  Key key;
  uint64_t hash = 0;
  for (int i = 0; i < kRank; ++i) {
    key[3 * i] = i ? strides[i - 1] : reinterpret_cast<uintptr_t>(data);
    key[3 * i + 1] = sizes[i];
    key[3 * i + 2] = box[i];
  }
  for (const uint64_t word : key) hash = (hash ^ word ^ hash >> 32) * 0x9e3779b97f4a7c15;
  Entry& entry = cache[hash >> (64 - kSlotBits)];
  if (entry.key == key) {
    std::memcpy(&map, entry.map, sizeof(map));
    return cudaSuccess;
  }
  GPT2_TRY(encode_uncached(map, data, sizes, strides, box));
  entry.key = key;
  std::memcpy(entry.map, &map, sizeof(map));
  return cudaSuccess;
}

inline cudaError_t matrix_map(CUtensorMap& map, const Operand* data, int rows, int columns, int box_rows) {
  return encode_map(map, data, {cuuint64_t(columns), cuuint64_t(rows)}, {columns * sizeof(Operand)},
                    {kBoxWidth, cuuint32_t(box_rows)});
}

// A box of such a map has the K blocks of some rows one behind the other.
inline cudaError_t by_k_block(CUtensorMap& map, const Operand* data, cuuint64_t rows, cuuint64_t depth,
                              cuuint32_t box_rows, cuuint32_t k_blocks) {
  return encode_map(map, data, {kBoxWidth, rows, depth / kBoxWidth}, {depth * sizeof(Operand), kBoxRowBytes},
                    {kBoxWidth, box_rows, k_blocks});
}

// A matrix that is loaded in boxes of kRows rows. TMA is slow to fill rows past the end with zeros, so the last box has
// a map with fewer rows. The rest of its buffer keeps whatever it held.
template <int kRows>
struct TmaMatrix {
  CUtensorMap whole, last;

  cudaError_t describe(const Operand* data, int rows, int columns) {
    GPT2_TRY(matrix_map(last, data, rows, columns, (rows - 1) % kRows + 1));
    if (rows % kRows) return matrix_map(whole, data, rows, columns, kRows);
    whole = last;
    return cudaSuccess;
  }

  // `left` counts the matrix's rows from a box's first on.
  __device__ __forceinline__ const CUtensorMap& map_for(int left) const { return left < kRows ? last : whole; }
  __device__ __forceinline__ static int bytes_for(int left) { return min(left, kRows) * kBoxRowBytes; }

  template <int kCtas = 1>
  __device__ __forceinline__ void load(uint32_t to, ptx::Mbarrier& full, int column, int row, int left,
                                       ptx::Eviction eviction = ptx::Eviction::kNormal) const {
    if (left > 0) ptx::tma_load<kCtas>(to, full, map_for(left), column, row, eviction);
  }
};

}  // namespace gpt2
