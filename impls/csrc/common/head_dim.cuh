// The head size that a library's TMA kernels are built for. They take a head in slices of 64 features, which is a row
// of a TMA box.
#pragma once

#ifndef GPT2_HEAD_DIM
#define GPT2_HEAD_DIM 64
#endif

namespace gpt2 {

constexpr int kHeadDim = GPT2_HEAD_DIM, kSliceDim = 64;
constexpr int kHeadSlices = kHeadDim / kSliceDim;
static_assert(kHeadDim == 64 || kHeadDim == 128);

}  // namespace gpt2
