// One attention kernel, for KEYS. As a program: SMS SEQ HEADS CAUSAL CAPACITY prints its launch for a batch of one. A
// capacity other than 0 gives it a cache, and `past`, `start` and `length`.
#include "recorder.cuh"
// The kernels come after it.
#include <cstdlib>

#include "common/attention/output.cuh"
#include "common/shared_memory.cuh"

#if LINEAR
// In the softmax's place: P is the tile's Q beside 2 Q. What is left is the kernel's way from a thread's P to the
// output, with a result that can be proved.
namespace gpt2::sm100 {
struct LazySoftmax {
  float row_sum[2] = {0.25f, 0.25f};  // over a quad, 1

  __device__ void start(const float (&)[64], float) {}
  __device__ void allow_empty() {}
  __device__ void add_block_sum() {}
  __device__ bool overflowed() const { return false; }
  __device__ void rescale(const float (&)[64], float, float (&)[32]) {}

  __device__ void exponentiate(const float (&)[64], float, uint32_t (&p)[32]) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = warp % 4 * 32 + (warp / 4 - 1) * 16 + lane / 4 + row_of(2 * i) * 8;
      const int bytes = 2 * (column_of(2 * i) + lane % 4 * 2) ^ row % 8 * 16;  // under the swizzle
      p[i] = *reinterpret_cast<const uint32_t*>(dynamic_shared + row * kBoxRowBytes + bytes);
      const float2 pair = unpack_pair<Operand>(p[i]);
      p[16 + i] = pack_pair<Operand>(2 * pair.x, 2 * pair.y);
    }
  }
};
}  // namespace gpt2::sm100
#endif

#include "sm100/attention.cuh"

using namespace gpt2;
using recorder::pointer;

GPT2_DEFINE_KERNEL(instance)

int main(int, char** words) {
  recorder::sms = std::atoi(words[1]);
  const int64_t seq = std::atoi(words[2]), heads = std::atoi(words[3]), capacity = std::atoi(words[5]);
  const auto view = [&](char object, int64_t tokens) {
    return HeadsView{pointer<Operand>(object), tokens * heads * kHeadDim, heads * kHeadDim, kHeadDim};
  };
  CachedAttentionArgs args = {{{},
                               view('Q', seq),
                               view('K', seq),
                               view('V', seq),
                               pointer<Operand>('Y'),
                               1,
                               seq,
                               heads,
                               kHeadDim,
                               std::atoi(words[4]),
                               0.125f,
                               capacity ? capacity : seq}};
  if (capacity) {
    args.cache = {view('C', capacity), view('D', capacity), pointer<int32_t>('P')};
    args.attention.start = pointer<int32_t>('S');
    args.attention.length = pointer<int32_t>('L');
  }
#if BOUNDED
  return sm100::launch_attention<Kernel, BoundedKeys>(args);
#else
  return sm100::launch_attention<Kernel, AllKeys>(args.attention);
#endif
}
