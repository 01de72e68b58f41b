// The entry's Hopper chain as `fused`, for a case whose weights are new in every call.
#include "../fused/block.h"
#include "sm90_chain.cuh"

using gpt2::leetgpu::Solve;

extern "C" size_t converting_block_workspace_bytes(const ConvertingArgs* args) {
  return Solve::scratch_bytes(args->batch * args->seq);
}

extern "C" int converting_block(const ConvertingArgs* args) {
  Solve call = {args->x, args->out, int(args->batch * args->seq), int(args->batch)};
  call.causal = args->causal;
  call.stream = args->call.stream;
  call.scratch = static_cast<char*>(args->call.workspace);
  std::copy(std::begin(args->parameters), std::end(args->parameters), call.parameters);
  return gpt2::leetgpu::run_on_sm90(call);
}
