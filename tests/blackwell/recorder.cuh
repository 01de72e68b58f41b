// Stands in for the card, so that the kernels' own host code runs without one and prints its launch as JSON. Include it
// first.
//
// A pointer is a tag and a letter in its upper half, and an offset in its lower. A tensor map is a tag, and then the
// arguments that it was encoded from.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

namespace recorder {

constexpr uint32_t kPointerTag = 0x7a5a00, kMapTag = 0x7a5a5a5a;
inline int sms = 0;

template <class T>
T* pointer(char object, size_t elements = 0) {
  return reinterpret_cast<T*>(uint64_t(kPointerTag | object) << 32) + elements;
}

inline CUresult encode(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data, const cuuint64_t* sizes,
                       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  uint32_t words[32] = {kMapTag, rank, uint32_t(uintptr_t(data)), uint32_t(uintptr_t(data) >> 32)};
  for (cuuint32_t i = 0; i < rank; ++i) {
    words[4 + i] = sizes[i];
    words[8 + i] = i ? strides[i - 1] : 2;
    words[12 + i] = box[i];
  }
  std::memcpy(map, words, sizeof(words));
  return swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

template <class Kernel, class Op>
cudaError_t launch(const cudaLaunchConfig_t* config, Kernel, const Op& op) {
  unsigned cluster = 1;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension) cluster = config->attrs[i].val.clusterDim.x;
  }
  std::printf(R"({"ctas": %u, "threads": %u, "cluster": %u, "shared": %zu, "argument": ")", config->gridDim.x,
              config->blockDim.x, cluster, config->dynamicSmemBytes);
  for (size_t i = 0; i < sizeof(op); ++i) std::printf("%02x", reinterpret_cast<const unsigned char*>(&op)[i]);
  std::puts("\"}");
  return cudaSuccess;
}

template <class Kernel, class... Args>
cudaError_t launch(const cudaLaunchConfig_t*, Kernel, const Args&...) {  // not an Op
  return cudaErrorInvalidValue;
}

}  // namespace recorder

#define cudaLaunchKernelEx recorder::launch
#define cudaFuncSetAttribute(...) cudaSuccess
#define cudaGetDevice(device) (*(device) = 0)
#define cudaDeviceGetAttribute(value, ...) (*(value) = recorder::sms, cudaSuccess)
#define cudaGetDriverEntryPointByVersion(name, function, ...) (*(function) = reinterpret_cast<void*>(recorder::encode))
