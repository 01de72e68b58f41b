// The qkv stage: one GEMM with a bias.
#pragma once

#include "gemms.cuh"

using namespace gpt2;

GPT2_DEFINE_KERNEL(qkv)

extern "C" size_t qkv_packed_bytes(const LinearArgs* args) { return packed_layer(*args).bytes(); }

extern "C" int qkv_pack(const LinearArgs* args) {
  return pack({args->weight, args->bias}, packed_layer(*args), args->call.stream);
}

extern "C" int qkv(const LinearArgs* args) {
  return launch_with_bias<Kernel, false>({args->x, int(args->rows), packed_layer(*args)}, args->out, args->call.stream);
}
