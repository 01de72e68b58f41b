// The mlp stage on mma.sync: two GEMMs, with the hidden layer in the workspace.
#include "mixed.cuh"

using namespace gpt2::portable;

#if GPT2_MIXED
extern "C" size_t mlp_packed_bytes(const MlpArgs* args) { return mma::mixed::packed_bytes(*args); }
extern "C" int mlp_pack(const MlpArgs* args) { return mma::mixed::pack(*args); }
extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return mma::mixed::workspace_bytes(*args); }
extern "C" int mlp(const MlpArgs* args) { return mma::mixed::run_mlp<mma::Gemm>(*args); }
#else
extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return hidden_bytes(*args); }
extern "C" int mlp(const MlpArgs* args) { return run_mlp<mma::Gemm>(*args); }
#endif
