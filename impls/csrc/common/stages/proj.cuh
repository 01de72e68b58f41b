// The proj stage: one GEMM with a bias and the residual.
#pragma once

#include "gemms.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(proj)

cudaError_t gpt2::run_proj_gemm(const GemmProblem& problem, const Residual<Storage>& epilogue, cudaStream_t stream,
                                int* parts) {
  return launch_with_residual<Kernel>(problem, epilogue, stream, parts);
}

extern "C" size_t proj_packed_bytes(const LinearArgs* args) { return packed_layer(*args).bytes(); }

extern "C" int proj_pack(const LinearArgs* args) {
  return pack({args->weight, args->bias}, packed_layer(*args), args->call.stream);
}

extern "C" int proj(const LinearArgs* args) {
  return run_proj_gemm({args->x, int(args->rows), packed_layer(*args)}, {args->out, args->residual}, args->call.stream);
}
