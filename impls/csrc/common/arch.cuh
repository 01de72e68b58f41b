// The persistent kernels of the architecture that is being compiled for, in the namespace `arch`.
#pragma once

#if __CUDA_ARCH_LIST__ >= 1000 || defined(GPT2_TCGEN05_MODEL)
#define GPT2_HOPPER 0
#include "../sm100/attention.cuh"
#include "../sm100/gemm_tiles.cuh"
namespace arch = gpt2::sm100;
#else
#define GPT2_HOPPER 1
#include "../sm90/attention_tiles.cuh"
#include "../sm90/gemm_tiles.cuh"
namespace arch = gpt2::sm90;
#endif
