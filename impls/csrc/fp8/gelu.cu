// out = GELU(x W + b), from FP8 operands and as the next GEMM's.
#include "linear.cuh"

namespace gpt2::fp8 {

struct GeluCodes {
  Fp8* out;
  const float* out_scale;

  template <class Tile>
  struct Thread : DefaultHooks {
    static_assert(Tile::kSplitK == 1);
    const GeluCodes& args;
    const PackedLinear& layer;
    const Fragment<Tile> fragment;
    float inverse_scale;

    __device__ __forceinline__ Thread(const GeluCodes& args, const PackedLinear& layer, Fragment<Tile> fragment)
        : args(args), layer(layer), fragment(fragment) {
      inverse_scale = __fdividef(1, *args.out_scale);
    }

    __device__ __forceinline__ void init(int, int group, float (&values)[8]) {
      fragment.read(layer.bias(), group, values);
    }

    __device__ __forceinline__ void finish(int row, int group, float (&values)[8]) {
      activate<true>(values);
      multiply(values, inverse_scale);
      fragment.store(args.out, row, group, Vec8<Fp8>::pack(values));
    }
  };
};

}  // namespace gpt2::fp8

GPT2_DEFINE_KERNEL(fp8_gelu)

extern "C" int linear(const Fp8LinearArgs* args) {
  const GeluCodes epilogue = {static_cast<Fp8*>(args->out), args->out_scale};
  return launch_linear<Kernel, arch::PlainTiles>(*args, problem_of(*args), epilogue);
}
