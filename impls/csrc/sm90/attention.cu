// The attention stage on Hopper.
#include "attention_tiles.cuh"

namespace arch = gpt2::sm90;

#include "../common/stages/attention.cuh"
