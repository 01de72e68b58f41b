// One GEMM kernel, of the tile TILE and the epilogue EPILOGUE. As a program: SMS ROWS IN OUT prints its launch.
#include "recorder.cuh"
// The kernels come after it.
#include <cstdlib>

#include "fused/folded_norm.cuh"
#include "sm100/gemm_tiles.cuh"

using namespace gpt2;
using namespace gpt2::sm100;
using recorder::pointer;

GPT2_DEFINE_KERNEL(instance)

auto bias() { return Bias<false>{pointer<Operand>('Y'), pointer<float>('B')}; }
auto residual() { return Residual<Storage>{pointer<Storage>('Y'), pointer<Storage>('R'), pointer<Moments>('M')}; }
auto folded() {
  return fused::FoldedNorm<true, fused::StoredMoments>{pointer<Operand>('Y'), 1e-5f, {pointer<Moments>('M'), 2}};
}

auto inline_moments() { return fused::FoldedNorm<false, fused::InlineMoments>{pointer<Operand>('Y'), 1e-5f}; }

int main(int, char** words) {
  recorder::sms = std::atoi(words[1]);
  const PackedLinear layer = {pointer<char>('W'), std::atoi(words[3]), std::atoi(words[4])};
  using Tile =
      GemmTile<BLOCK_N, BLOCK_M / 128, SPLIT_K, std::is_same_v<decltype(EPILOGUE()), decltype(inline_moments())>>;
  return Tiles<Tile>::launch<Kernel>({pointer<LinearOperand>('X'), std::atoi(words[2]), layer}, EPILOGUE(), nullptr);
}
