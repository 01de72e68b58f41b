// out = residual + x W + b, from FP8 operands.
#include "linear.cuh"

GPT2_DEFINE_KERNEL(fp8_residual)

extern "C" int linear(const Fp8LinearArgs* args) {
  const GemmProblem problem = problem_of(*args);
  const Residual<Storage> epilogue = {static_cast<Storage*>(args->out), args->residual};
  return launch_linear<Kernel, arch::ResidualTiles>(
      *args, problem.layer.in > problem.layer.out ? problem.on_hidden_layer() : problem, epilogue);
}
