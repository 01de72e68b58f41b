// The lists of tiles for the format that the linear layers' weights have.
#pragma once

#include "../common/math.cuh"

#if GPT2_INT4_WEIGHTS
#include "../int4/mixed_input_tiles.cuh"
#else
#include "gemm_tiles.cuh"
#endif
