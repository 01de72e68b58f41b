// The mlp stage on Hopper.
#include "gemm_tiles.cuh"

namespace arch = gpt2::sm90;

#include "../common/stages/mlp.cuh"
