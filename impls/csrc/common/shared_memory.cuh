// The layout of dynamic shared memory in a TMA kernel: the pipelines' tile buffers, then a control block with the
// mbarriers and any other small state.
#pragma once

namespace gpt2 {

constexpr int kSharedLimit = 232448;  // the most bytes a CTA can have

// With no static allocation before it, this has the 1024-byte alignment that swizzling needs.
extern __shared__ __align__(1024) unsigned char dynamic_shared[];

// A kernel's shared memory: the arena, in which rings keep their stages, and then its barriers and whatever else.
template <int kBufferBytes, class Control>
struct SharedMemory {
  static constexpr int kBytes = kBufferBytes + sizeof(Control);
  static_assert(kBytes <= kSharedLimit);

  __device__ __forceinline__ static Control& control() {
    return *reinterpret_cast<Control*>(dynamic_shared + kBufferBytes);
  }
};

// The arena that fits beside a control, whose own size hardly depends on the arena.
template <template <int> class Control>
constexpr int kBufferBytesBeside = (kSharedLimit - sizeof(Control<kSharedLimit>)) / 1024 * 1024;

}  // namespace gpt2
