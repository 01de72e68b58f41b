// The proj stage in exact fp32.
#include "gemm.cuh"

using namespace gpt2;
using namespace gpt2::portable;

extern "C" int proj(const LinearArgs* args) { return run_proj<simt::Gemm>(*args); }
