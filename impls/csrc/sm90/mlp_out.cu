// The MLP's second GEMM on Hopper.
#include "linear_tiles.cuh"

namespace arch = gpt2::sm90;

#include "../common/stages/mlp_out.cuh"
