// The MLP's second GEMM on Blackwell.
#include "gemm_tiles.cuh"

namespace arch = gpt2::sm100;

#include "../common/stages/mlp_out.cuh"
