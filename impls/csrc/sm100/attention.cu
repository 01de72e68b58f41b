// The attention stage on Blackwell.
#include "attention.cuh"

namespace arch = gpt2::sm100;

#include "../common/stages/attention.cuh"
