// A library's `block`, with what changes from call to call as arguments, which ctypes passes faster than it fills a
// struct.
#pragma once

#include "block.h"

extern "C" int block(const BlockArgs* args);

extern "C" int block_on(const BlockArgs* rest, const Storage* x, Storage* out, void* workspace, cudaStream_t stream) {
  BlockArgs args = *rest;
  args.x = x;
  args.out = out;
  args.call.workspace = workspace;
  args.call.stream = stream;
  return block(&args);
}
