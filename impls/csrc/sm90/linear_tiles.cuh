// The lists of tiles for every format of the linear layers' weights. A build sees those of its own.
#pragma once

#include "../int4/mixed_input_tiles.cuh"
#include "gemm_tiles.cuh"
