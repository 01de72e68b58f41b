// The GEMMs of the block's stages, on a GEMM for few rows or the architecture's persistent one.
//
// The headers of this folder are the same on Hopper and Blackwell. A source first includes its architecture's kernels,
// and names their namespace `arch`.
#pragma once

#include "../few_rows/skinny_tiles.cuh"
#include "../few_rows/streaming_tiles.cuh"
#include "shared.cuh"

namespace gpt2 {
namespace {  // what follows depends on the tunables, as the lists of tiles do

// Few rows go to the streaming or the skinny GEMM, unless a tunable has fixed the tile. `otherwise` takes the problem
// as a template's argument, so that its kernels are built only if it can run.
template <class Kernel, class Skinny, class Epilogue, class Otherwise>
cudaError_t few_rows_or(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream,
                        Otherwise otherwise) {
  if constexpr (kStreamsAlways) {
    return launch_streamed<Kernel>(problem, epilogue, stream);
  } else {
#ifndef GPT2_TUNED
    if (is_streamed(problem)) return launch_streamed<Kernel>(problem, epilogue, stream);
#if !GPT2_INT4_WEIGHTS
    if (is_skinny(problem)) return Skinny::template launch<Kernel>(problem, epilogue, stream);
#endif
#endif
    return otherwise(problem);
  }
}

template <class Kernel, bool kGelu>
cudaError_t launch_with_bias(const GemmProblem& problem, Operand* out, cudaStream_t stream) {
  const Bias<kGelu> epilogue = {out, problem.layer.bias()};
  return few_rows_or<Kernel, PlainSkinnyTiles>(problem, epilogue, stream, [&](const auto& problem) {
    return arch::PlainTiles::launch<Kernel>(problem, epilogue, stream);
  });
}

// `parts` is as in GemmTiles. The GEMMs for few rows write no moments.
template <class Kernel>
cudaError_t launch_with_residual(const GemmProblem& problem, const Residual<Storage>& epilogue, cudaStream_t stream,
                                 int* parts = nullptr) {
  return few_rows_or<Kernel, ResidualSkinnyTiles>(problem, epilogue, stream, [&](const auto& problem) {
    return arch::ResidualTiles::launch<Kernel>(problem, epilogue, stream, parts);
  });
}

}  // namespace
}  // namespace gpt2
