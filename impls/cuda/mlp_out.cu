// The MLP's second GEMM on Hopper, with its bias and the residual.
#include "hopper/gemm_choice.cuh"
#include "hopper/stages.cuh"

using namespace gpt2::hopper;

GPT2_DEFINE_KERNEL(mlp_out)

cudaError_t gpt2::hopper::close_mlp(const Problem& problem, const Residual<Storage>& epilogue, cudaStream_t stream) {
  return ResidualTiles::launch<Kernel>(problem, epilogue, stream);
}
