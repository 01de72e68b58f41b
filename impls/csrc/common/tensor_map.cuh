// The tensor memory accelerator: tensor maps on the host, box loads on the device.
//
// Every box is a slab: rows of 64 16-bit elements, 128 bytes, under the 128-byte swizzle that wgmma reads.
// Elements outside the tensor arrive as zeros.
#pragma once

#include <cuda.h>

#include <array>
#include <cstring>
#include <vector>

#include "../ptx/mbarrier.cuh"
#include "launch.cuh"

namespace gpt2::hopper {

constexpr int kSlabWidth = 64, kSlabRowBytes = 128;

// `sizes` and `box` run from the innermost dimension out. `strides`, in bytes, starts at the second.
template <int kRank>
cudaError_t encode_afresh(CUtensorMap& map, const Operand* data, const cuuint64_t (&sizes)[kRank],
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

// A block needs a dozen maps or more a call, and mostly the same ones as last time. A map depends on its arguments
// alone.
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
    key[3 * i] = i ? strides[i - 1] : reinterpret_cast<uintptr_t>(data), key[3 * i + 1] = sizes[i],
            key[3 * i + 2] = box[i];
  }
  for (const uint64_t word : key) hash = (hash ^ word ^ hash >> 32) * 0x9e3779b97f4a7c15;
  Entry& entry = cache[hash >> (64 - kSlotBits)];
  if (entry.key == key) {
    std::memcpy(&map, entry.map, sizeof(map));
    return cudaSuccess;
  }
  GPT2_TRY(encode_afresh(map, data, sizes, strides, box));
  entry.key = key, std::memcpy(entry.map, &map, sizeof(map));
  return cudaSuccess;
}

inline cudaError_t matrix_map(CUtensorMap& map, const Operand* data, int rows, int columns, int box_rows) {
  return encode_map(map, data, {cuuint64_t(columns), cuuint64_t(rows)}, {columns * sizeof(Operand)},
                    {kSlabWidth, cuuint32_t(box_rows)});
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A hint, so it may run before the memory is ready. Both the address and the size are multiples of 16 bytes.
__device__ __forceinline__ void prefetch_to_l2(const void* from, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// L2's eviction policies, as `createpolicy` encodes them.
enum class Keep : uint64_t { kAsUsual = 0x1000'0000'0000'0000, kBriefly = 0x12f0'0000'0000'0000 };

// With kCtas > 1 the box lands at the same address in each CTA of the cluster, and counts on each one's barrier.
template <int kCtas = 1>
__device__ __forceinline__ void load_box(uint32_t to, Barrier& landed, const CUtensorMap& map, int column, int row,
                                         Keep keep = Keep::kAsUsual) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
        "l"(&map), "r"(landed.address()), "r"(column), "r"(row), "l"(uint64_t(keep))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%3, %4}], [%2], %5, %6;" ::"r"(to),
        "l"(&map), "r"(landed.address()), "r"(column), "r"(row), "h"(uint16_t((1 << kCtas) - 1)), "l"(uint64_t(keep))
        : "memory");
  }
}

// A matrix that is loaded in boxes of kRows. TMA is slow to write zeros for rows past the end, so the last box has a
// shorter map. The rest of its slab keeps whatever it held.
template <int kRows>
struct BoxedMatrix {
  CUtensorMap whole, last;

  cudaError_t describe(const Operand* data, int rows, int columns) {
    GPT2_TRY(matrix_map(last, data, rows, columns, (rows - 1) % kRows + 1));
    if (rows % kRows) return matrix_map(whole, data, rows, columns, kRows);
    whole = last;
    return cudaSuccess;
  }

  // `left` counts the matrix's rows from `row` on.
  template <int kCtas = 1>
  __device__ __forceinline__ void load(uint32_t to, Barrier& landed, int column, int row, int left,
                                       Keep keep = Keep::kAsUsual) const {
    if (left > 0) load_box<kCtas>(to, landed, left < kRows ? last : whole, column, row, keep);
  }
};

// Rows of one head, from a map over (64, seq, heads, batch).
template <int kCtas = 1>
__device__ __forceinline__ void load_head_box(uint32_t to, Barrier& landed, const CUtensorMap& map, int batch, int head,
                                              int row) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {0, %3, %4, %5}], [%2];" ::"r"(to),
        "l"(&map), "r"(landed.address()), "r"(row), "r"(head), "r"(batch)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {0, %3, %4, %5}], [%2], %6;" ::"r"(to),
        "l"(&map), "r"(landed.address()), "r"(row), "r"(head), "r"(batch), "h"(uint16_t((1 << kCtas) - 1))
        : "memory");
  }
}

}  // namespace gpt2::hopper
