// The layout of dynamic shared memory in a TMA kernel: the pipelines' tile buffers, then a control block with the
// mbarriers and any other small state.
#pragma once

namespace gpt2 {

constexpr int kSharedLimit = 232448;  // the most bytes a CTA can have

// With no static allocation before it, this has the 1024-byte alignment that swizzling needs.
extern __shared__ __align__(1024) unsigned char dynamic_shared[];

// kBufferBytes of tile buffers, followed by a `Control`.
template <int kBufferBytes, class Control>
struct SharedMemory {
  static constexpr int kBytes = kBufferBytes + sizeof(Control);
  static_assert(kBytes <= kSharedLimit);

  __device__ __forceinline__ static Control& control() {
    return *reinterpret_cast<Control*>(dynamic_shared + kBufferBytes);
  }
};

// How many bytes of tile buffers fit beside a `Control<buffer bytes>`, whose own size hardly depends on that number.
template <template <int> class Control>
constexpr int kBufferBytesBeside = (kSharedLimit - sizeof(Control<kSharedLimit>)) / 1024 * 1024;

}  // namespace gpt2
