// One attention kernel, for KEYS. As a program: SMS SEQ HEADS CAUSAL CAPACITY prints its launch for a batch of one. A
// capacity other than 0 gives it a cache, and `past`, `start` and `length`.
#include "recorder.cuh"
// The kernels come after it.
#include <cstdlib>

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
