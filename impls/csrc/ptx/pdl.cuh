// Programmatic dependent launch (PDL), on the device. These calls do nothing before sm_90, or in a launch without the
// PDL attribute. common/launch.cuh has the rules.
#pragma once

namespace gpt2::ptx {

// Lets the next kernel start its prologue as soon as an SM has room for it.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once every earlier kernel in the stream has finished and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same in a basic block of its own, so that ptxas moves no arithmetic from before the wait to behind it. `size` is
// any kernel argument that is not negative.
__device__ __forceinline__ void pdl_wait_in_place(int size) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred never; setp.lt.s32 never, %0, 0;\n"
      "again: griddepcontrol.wait;\n"
      "@never bra.uni again; }" ::"r"(size)
      : "memory");
#endif
}

}  // namespace gpt2::ptx
