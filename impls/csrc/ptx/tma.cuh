// TMA on the device: box loads that complete on an mbarrier, and prefetches. common/tensor_map.cuh makes the maps.
#pragma once

#include <cuda.h>

#include "mbarrier.cuh"

namespace gpt2::ptx {

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A hint, so it may run before the memory is ready. Both the address and the size are multiples of 16 bytes.
__device__ __forceinline__ void prefetch_to_l2(const void* from, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// Contiguous bytes. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_load(uint32_t to, Mbarrier& full, const void* from, unsigned bytes,
                                          Eviction eviction = Eviction::kNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(full.address()), "l"(uint64_t(eviction))
      : "memory");
}

// With kCtas > 1 the load is a multicast: the box is written at the same address in each CTA of the cluster, and its
// bytes count on each CTA's own barrier.
template <int kCtas = 1>
__device__ __forceinline__ void tma_load(uint32_t to, Mbarrier& full, const CUtensorMap& map, int column, int row,
                                         Eviction eviction = Eviction::kNormal) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
        "l"(&map), "r"(full.address()), "r"(column), "r"(row), "l"(uint64_t(eviction))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%3, %4}], [%2], %5, %6;" ::"r"(to),
        "l"(&map), "r"(full.address()), "r"(column), "r"(row), "h"(uint16_t((1 << kCtas) - 1)), "l"(uint64_t(eviction))
        : "memory");
  }
}

// The same from a map of four dimensions. The coordinates run from the innermost out.
template <int kCtas = 1>
__device__ __forceinline__ void tma_load(uint32_t to, Mbarrier& full, const CUtensorMap& map, int4 at) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
        "l"(&map), "r"(full.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
        "l"(&map), "r"(full.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(uint16_t((1 << kCtas) - 1))
        : "memory");
  }
}

// From a map of three dimensions, of whose innermost a box takes all.
__device__ __forceinline__ void tma_load_rows(uint32_t to, Mbarrier& full, const CUtensorMap& map, int2 at,
                                              Eviction eviction = Eviction::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address()), "r"(at.x), "r"(at.y), "l"(uint64_t(eviction))
      : "memory");
}

}  // namespace gpt2::ptx
