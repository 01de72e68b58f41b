// out = x W + b, from FP8 operands.
#include "linear.cuh"

GPT2_DEFINE_KERNEL(fp8_linear)

extern "C" int linear(const Fp8LinearArgs* args) {
  const GemmProblem problem = problem_of(*args);
  const Bias<false> epilogue = {static_cast<Storage*>(args->out), problem.layer.bias()};
  return launch_linear<Kernel, arch::PlainTiles>(*args, problem, epilogue);
}
