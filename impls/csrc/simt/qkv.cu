// The qkv stage in exact fp32.
#include "gemm.cuh"

using namespace gpt2;
using namespace gpt2::portable;

extern "C" int qkv(const LinearArgs* args) { return run_qkv<simt::Gemm>(*args); }
