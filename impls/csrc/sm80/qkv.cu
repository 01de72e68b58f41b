// The qkv stage on mma.sync.
#include "mixed.cuh"

using namespace gpt2;
using namespace gpt2::portable;

#if GPT2_MIXED
extern "C" size_t qkv_packed_bytes(const LinearArgs* args) { return sm80::mixed::packed_bytes(*args); }
extern "C" int qkv_pack(const LinearArgs* args) { return sm80::mixed::pack(*args); }
extern "C" size_t qkv_workspace_bytes(const LinearArgs* args) { return sm80::mixed::workspace_bytes(*args); }
extern "C" int qkv(const LinearArgs* args) { return sm80::mixed::run_linear(*args, Bias<Storage>{args->bias}); }
#else
extern "C" int qkv(const LinearArgs* args) { return run_qkv<sm80::Gemm>(*args); }
#endif
