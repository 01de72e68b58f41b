// The layernorm stage for every card and storage type: a warp per row. Any row of a GPT-2 stays in registers.
#include "launch.cuh"
#include "layernorm.cuh"

#ifndef WARPS
#define WARPS 4
#endif

namespace gpt2 {

template <int kCachedVecs>
__global__ void __launch_bounds__(WARPS* kWarp) layernorm_rows(const LayernormArgs args) {
  normalise_rows<kCachedVecs, WARPS>(args, blockIdx.x);
}

}  // namespace gpt2

extern "C" int layernorm(const LayernormArgs* args) {
  using namespace gpt2;
  const Launch how = {unsigned(ceil_div(args->rows, WARPS)), WARPS * kWarp, args->call.stream};
  return with_cached_vecs(args->width,
                          [&](auto vecs) { return launch<layernorm_rows<decltype(vecs)::value>>(how, *args); });
}
