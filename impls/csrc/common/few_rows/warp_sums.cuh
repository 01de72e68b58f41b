// The reduction through shared memory that ends a GEMM whose warps split K.
#pragma once

#include "../../ptx/mma.cuh"
#include "../../ptx/warp.cuh"
#include "../epilogue_math.cuh"

namespace gpt2 {

// A pair of ones. As an MMA's operand it sums the rows.
constexpr uint32_t kOnes = std::is_same_v<Operand, __half> ? 0x3c00'3c00 : 0x3f80'3f80;

// Each warp has a whole tile of sums.
template <class Tile>
struct WarpSums {
  // A row has its sums, then its moments. The padding keeps a warp's stores on different banks.
  static constexpr int kRowBytes = (Tile::kColumns + 4) * sizeof(float);
  static constexpr int kMomentsOffset = Tile::kColumns * sizeof(float);
  static constexpr int kWarpBytes = Tile::kRows * kRowBytes, kBytes = Tile::kWarps * kWarpBytes;

  // `row` is where the first warp's sums of the pair's row lie.
  template <class Pair>
  __device__ __forceinline__ static void finish(const Pair& pair, uint32_t row, unsigned column) {
    const float2 moments = Pair::kNeedsMoments ? total(row + kMomentsOffset) : float2{};
    pair.finish(total(row + column * sizeof(float)), {moments.x, moments.y});
  }

 private:
  // Adds up all warps' pairs at `address`, as a tree.
  __device__ __forceinline__ static float2 total(uint32_t address) {
    float2 pairs[Tile::kWarps];
#pragma unroll
    for (int warp = 0; warp < Tile::kWarps; ++warp) pairs[warp] = ptx::load_shared_pair(address + warp * kWarpBytes);
#pragma unroll
    for (int distance = 1; distance < Tile::kWarps; distance *= 2) {
#pragma unroll
      for (int i = 0; i + distance < Tile::kWarps; i += 2 * distance) {
        pairs[i] = {pairs[i].x + pairs[i + distance].x, pairs[i].y + pairs[i + distance].y};
      }
    }
    return pairs[0];
  }
};

}  // namespace gpt2
