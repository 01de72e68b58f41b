// The proj stage on mma.sync.
#include "gemm.cuh"

using namespace gpt2::portable;

extern "C" int proj(const LinearArgs* args) { return run_proj<mma::Gemm>(*args); }
