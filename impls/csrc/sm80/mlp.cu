// The mlp stage on mma.sync: two GEMMs, with the hidden layer in the workspace.
#include "mixed.cuh"

using namespace gpt2;
using namespace gpt2::portable;

#if GPT2_MIXED
extern "C" size_t mlp_packed_bytes(const MlpArgs* args) { return sm80::mixed::packed_bytes(*args); }
extern "C" int mlp_pack(const MlpArgs* args) { return sm80::mixed::pack(*args); }
extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return sm80::mixed::workspace_bytes(*args); }
extern "C" int mlp(const MlpArgs* args) { return sm80::mixed::run_mlp<sm80::Gemm>(*args); }
#else
extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return hidden_bytes(*args); }
extern "C" int mlp(const MlpArgs* args) { return run_mlp<sm80::Gemm>(*args); }
#endif
