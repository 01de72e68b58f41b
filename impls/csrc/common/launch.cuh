// Launching kernels, with programmatic dependent launch (PDL) where the card has it.
//
// Under PDL a kernel may start while the one before it in the stream still runs. It must call `ptx::pdl_wait` before it
// reads anything that an earlier kernel writes, or writes anything at all. It must not read those inputs through `const
// __restrict__`, which lets the compiler move the load above the wait.
//
// Give a kernel's dynamic shared memory as `launch<kernel, bytes>(...)`. No compiler report shows that size, but as a
// template argument it ends up in a symbol's name, where task=build reads it without a GPU.
#pragma once

#include <gpt2block.h>

#include <atomic>

#include "../ptx/pdl.cuh"

// Build with -DGPT2_DEPENDENT_LAUNCH=0 to launch every kernel without PDL. The kernels themselves stay the same.
#ifndef GPT2_DEPENDENT_LAUNCH
#define GPT2_DEPENDENT_LAUNCH 1
#endif
static_assert(GPT2_DEPENDENT_LAUNCH == 0 || GPT2_DEPENDENT_LAUNCH == 1, "GPT2_DEPENDENT_LAUNCH must be 0 or 1.");

// Whether the persistent kernels are Hopper's, and not Blackwell's.
#if __CUDA_ARCH_LIST__ >= 1000 || defined(GPT2_TCGEN05_MODEL)
#define GPT2_HOPPER 0
#else
#define GPT2_HOPPER 1
#endif

#define GPT2_TRY(call)                                    \
  do {                                                    \
    if (const cudaError_t status = (call)) return status; \
  } while (0)

// Defines the kernel template gpt2::kernels::NAME, which is what a profiler shows, and the tag Kernel that launches it.
// Its one argument is an Op, such as a GEMM with its tile and epilogue.
#define GPT2_DEFINE_KERNEL(NAME)                                                                           \
  namespace gpt2::kernels {                                                                                \
  template <class Op>                                                                                      \
  __global__ void __launch_bounds__(Op::kCtaThreads, Op::kCtasPerSm) NAME(const __grid_constant__ Op op) { \
    op.run();                                                                                              \
  }                                                                                                        \
  }                                                                                                        \
  namespace {                                                                                              \
  struct Kernel {                                                                                          \
    template <class Op>                                                                                    \
    static constexpr auto of = gpt2::kernels::NAME<Op>;                                                    \
  };                                                                                                       \
  }

namespace gpt2 {

constexpr int kMaxDevices = 64;

inline int current_device() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

// An attribute of the current device, asked for once.
template <cudaDeviceAttr kAttribute>
int device_attribute() {
  static std::atomic<int> cache[kMaxDevices];
  const int device = current_device();
  int value = cache[device];
  if (!value && cudaDeviceGetAttribute(&value, kAttribute, device) == cudaSuccess) cache[device] = value;
  return value;
}

inline int sm_count() { return device_attribute<cudaDevAttrMultiProcessorCount>(); }

struct Launch {
  dim3 grid;
  int threads;
  cudaStream_t stream;
  int cluster = 1;        // CTAs along x
  bool dependent = true;  // use PDL, so the kernel must call pdl_wait
  // Has the SM set aside all the shared memory that it can, for the kernels that start beside it.
  bool shares_sm = false;
};

// `used` keeps the symbol in the object file even where the call is inlined.
template <auto kKernel, int kSharedBytes = 0, class... Args>
__attribute__((used)) cudaError_t launch(const Launch& how, const Args&... args) {
  static std::atomic<bool> prepared[kMaxDevices];
  if (const int device = current_device(); kSharedBytes && !prepared[device]) {
    GPT2_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    if (how.shares_sm)
      GPT2_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared));
    prepared[device] = true;
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {how.grid, dim3(how.threads), kSharedBytes, how.stream, attributes, 0};
#if GPT2_DEPENDENT_LAUNCH
#if __CUDA_ARCH_LIST__ >= 900  // code built for an older card has no wait in it, whatever card runs it
  if (how.dependent) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs].val.programmaticStreamSerializationAllowed = 1;
    ++config.numAttrs;
  }
#endif
#endif
  if (how.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs].val.clusterDim = {unsigned(how.cluster), 1, 1};
    ++config.numAttrs;
  }
  return cudaLaunchKernelEx(&config, kKernel, args...);
}

// For a short kernel between two that take whole SMs. Its CTAs would crowd onto the first SMs that come free, so a grid
// that can have one CTA on each asks for over half an SM's shared memory.
template <auto kKernel, class... Args>
cudaError_t launch_spread(const Launch& how, const Args&... args) {
  constexpr int kOverHalfBytes = 116 * 1024;
  return how.grid.x <= sm_count() ? launch<kKernel, kOverHalfBytes>(how, args...) : launch<kKernel>(how, args...);
}

}  // namespace gpt2
