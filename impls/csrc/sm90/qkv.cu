// The qkv stage on Hopper.
#include "linear_tiles.cuh"

namespace arch = gpt2::sm90;

#include "../common/stages/qkv.cuh"
