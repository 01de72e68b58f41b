// The persistent kernels of the architecture that is being compiled for, in the namespace `arch`.
#pragma once

#include "launch.cuh"

#if !GPT2_HOPPER
#include "../sm100/attention.cuh"
#include "../sm100/gemm_tiles.cuh"
namespace arch = gpt2::sm100;
#else
#include "../sm90/attention_tiles.cuh"
#include "../sm90/linear_tiles.cuh"
namespace arch = gpt2::sm90;
#endif
