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

// Rows of one head, from a map over (64, seq, heads, batch).
template <int kCtas = 1>
__device__ __forceinline__ void tma_load_head(uint32_t to, Mbarrier& full, const CUtensorMap& map, int batch, int head,
                                              int row) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {0, %3, %4, %5}], [%2];" ::"r"(to),
        "l"(&map), "r"(full.address()), "r"(row), "r"(head), "r"(batch)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {0, %3, %4, %5}], [%2], %6;" ::"r"(to),
        "l"(&map), "r"(full.address()), "r"(row), "r"(head), "r"(batch), "h"(uint16_t((1 << kCtas) - 1))
        : "memory");
  }
}

}  // namespace gpt2::ptx
