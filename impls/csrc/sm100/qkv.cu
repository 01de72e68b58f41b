// The qkv stage on Blackwell.
#include "gemm_tiles.cuh"

namespace arch = gpt2::sm100;

#include "../common/stages/qkv.cuh"
