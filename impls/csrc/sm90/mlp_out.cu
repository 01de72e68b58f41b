// The MLP's second GEMM on Hopper, with its bias and the residual.
#include "gemm_tiles.cuh"
#include "stages.cuh"

using namespace gpt2;
using namespace gpt2::sm90;

GPT2_DEFINE_KERNEL(mlp_out)

// The hidden layer can be larger than L2, which holds the rows that were written last. So those go first, and what has
// been read makes way for them. Across a wide layer the tiles drift too far apart for that.
cudaError_t sm90::run_mlp_out(GemmProblem problem, const Residual<Storage>& epilogue, cudaStream_t stream) {
  constexpr int kNarrow = 1024;
  problem.reversed = true;
  problem.eviction = problem.layer.out <= kNarrow ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
  return ResidualTiles::launch<Kernel>(problem, epilogue, stream);
}
