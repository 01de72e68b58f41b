// The persistent attention in 16 bits, with FP8 codes as its result. `call.packed` holds their scale.
#include "../common/arch.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(fp8_attention)

extern "C" int attention(const AttentionArgs* args) {
  const bool is_bounded = args->start || args->length || args->keys != args->seq;
  return is_bounded ? arch::launch_attention<Kernel, BoundedKeys>({*args})
                    : arch::launch_attention<Kernel, AllKeys>(*args);
}
