// How the operators divide rows among threads. A row has a power of two of threads, which hold it in registers, so it
// is read once whatever is summed over it. A CTA takes as many rows as fill it.
#pragma once

#include <algorithm>
#include <climits>
#include <cstring>

#include "../common/launch.cuh"
#include "../ptx/warp.cuh"

namespace gpt2::operators {

constexpr int kMinThreads = 128, kMaxThreads = 512;

constexpr int kVecSize = 8;
using Vec = Vec8<Storage>;

// Accesses to eight neighbouring elements, of which the first `left` lie within the row. The others load as zeros.
// Unless the rows are kAligned and have whole vectors, each element takes an instruction.
template <bool kAligned, class Packed = Vec, class Element>
__device__ __forceinline__ Packed load(int left, const Element* from) {
  if constexpr (kAligned) {
    return left > 0 ? *reinterpret_cast<const Packed*>(from) : Packed{};
  } else {
    Element elements[kVecSize];
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) elements[i] = i < left ? from[i] : Element{};
    Packed packed;
    memcpy(&packed, elements, sizeof(packed));
    if constexpr (std::is_class_v<Packed>) ptx::fence_operand(packed.words);  // or each element keeps a register
    return packed;
  }
}

template <bool kAligned>
__device__ __forceinline__ void store(int left, Storage* to, const Vec& vec) {
  if constexpr (kAligned) {
    if (left > 0) *reinterpret_cast<Vec*>(to) = vec;
  } else {
    Storage elements[kVecSize];
    memcpy(elements, &vec, sizeof(vec));
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i < left) to[i] = elements[i];
    }
  }
}

struct RowThreads {
  int shift;  // log2 of their number

  // The fewest that hold `width` elements at `vecs` vectors each. If that leaves the card idle, up to one for each
  // vector.
  static RowThreads of(int64_t rows, int64_t width, int vecs) {
    int shift = 0;
    while (vecs * kVecSize << shift < width) ++shift;
    while (kVecSize << shift < width && 1 << shift < kMaxThreads && rows << shift < sm_count() * kMinThreads) ++shift;
    return {shift};
  }

  template <auto kKernel, class Args>
  cudaError_t launch_on(int64_t rows, const Args& args) const {
    const int threads = std::max(1 << shift, kMinThreads);
    const int64_t ctas = ceil_div(rows, threads >> shift);
    if (threads > kMaxThreads || rows > INT_MAX) return cudaErrorInvalidValue;
    return launch<kKernel>({unsigned(ctas), threads, args.call.stream}, args, *this);
  }

  __device__ __forceinline__ unsigned row() const {
    return blockIdx.x * (blockDim.x >> shift) + (threadIdx.x >> shift);
  }

  // Of the thread's vector `index`.
  __device__ __forceinline__ int column(int index) const {
    return ((index << shift) + (threadIdx.x & ((1 << shift) - 1))) * kVecSize;
  }

  // Over the row, for all its threads. The whole CTA calls it.
  template <class Combine>
  __device__ __forceinline__ float reduce(float value, Combine combine) const {
    __shared__ float of_warps[kMaxThreads / kWarp];  // one for each type of `combine`
    const auto across_lanes = [&](int lanes) {
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
    };
    across_lanes(1 << shift);
    if (const int warps = (1 << shift) / kWarp; warps > 1) {
      if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
      __syncthreads();
      value = of_warps[(threadIdx.x / kWarp & -warps) + (threadIdx.x & (warps - 1))];
      across_lanes(warps);
    }
    return value;
  }

  __device__ __forceinline__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  __device__ __forceinline__ float max(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }
};

// The vectors that a thread holds of a row which is summed over.
constexpr int kVecs = 4;

}  // namespace gpt2::operators
