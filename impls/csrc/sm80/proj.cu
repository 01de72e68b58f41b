// The proj stage on mma.sync.
#include "mixed.cuh"

using namespace gpt2;
using namespace gpt2::portable;

#if GPT2_MIXED
extern "C" size_t proj_packed_bytes(const LinearArgs* args) { return sm80::mixed::packed_bytes(*args); }
extern "C" int proj_pack(const LinearArgs* args) { return sm80::mixed::pack(*args); }
extern "C" size_t proj_workspace_bytes(const LinearArgs* args) { return sm80::mixed::workspace_bytes(*args); }
extern "C" int proj(const LinearArgs* args) {
  return sm80::mixed::run_linear(*args, BiasResidual<Storage>{{args->bias}, args->residual});
}
#else
extern "C" int proj(const LinearArgs* args) { return run_proj<sm80::Gemm>(*args); }
#endif
