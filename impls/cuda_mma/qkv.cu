// The qkv stage on mma.sync.
#include "gemm.cuh"

using namespace gpt2::portable;

extern "C" int qkv(const LinearArgs* args) { return run_qkv<mma::Gemm>(*args); }
