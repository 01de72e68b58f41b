// A list of a persistent GEMM's tiles, which launches the fastest for a problem.
#pragma once

#include "cta.cuh"
#include "epilogue.cuh"
#include "tile_picker.cuh"

namespace gpt2 {

template <template <class Tile, class Epilogue> class Gemm, class CostModel, class... Choices>
struct GemmTiles : TilePicker<CostModel, Choices...> {
  // If the epilogue writes moments, `parts` is set to how many it writes for each row.
  template <class Kernel, class Epilogue>
  static cudaError_t launch(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream,
                            int* parts = nullptr) {
    return GemmTiles::with_best(problem, [&](auto tile) {
      using Tile = decltype(tile);
      if (parts) *parts = moment_parts<typename Tile::Slice>(problem.layer.out);
      Gemm<Tile, Epilogue> gemm;
      GPT2_TRY(gemm.describe(problem, epilogue));
      return launch_persistent<Kernel>(gemm, problem.sms, stream);
    });
  }
};

}  // namespace gpt2
