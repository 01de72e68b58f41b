// The mlp stage in exact fp32: two GEMMs, with the hidden layer in the workspace.
#include "gemm.cuh"

using namespace gpt2;
using namespace gpt2::portable;

extern "C" size_t mlp_workspace_bytes(const MlpArgs* args) { return hidden_bytes(*args); }

extern "C" int mlp(const MlpArgs* args) { return run_mlp<simt::Gemm>(*args); }
