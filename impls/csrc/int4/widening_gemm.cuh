// Hopper's persistent GEMM on four-bit weights, for many rows. The spare warps load a K block's codes, dequantise them
// in registers and write them into its stage, where TMA would put 16-bit weights. The consumers see no difference.
#pragma once

#include "../sm90/gemm.cuh"

namespace gpt2::int4_weights {

template <class TileShape, class Epilogue>
struct WideningGemm : sm90::Gemm<TileShape, Epilogue> {
  using Tile = TileShape;
  using Base = sm90::Gemm<Tile, Epilogue>;
  using Base::order, Base::problem, Base::residual;
  static constexpr int kLentRegisters = 24;
  static constexpr bool kFolded = Epilogue::Pair::kNeedsMoments;
  static_assert(Tile::kMulticast == 1, "multicast must be 1 with four-bit weights");

  __device__ __forceinline__ void run() const { sm90::run_op(*this); }

  // Each warp arrives at every stage, those of the residual too. Weights need no PDL wait.
  template <int kSpareThreads>
  __device__ __forceinline__ void assist(int thread) const {
    static_assert(kSpareThreads == sm90::kWideningWarps * kWarp);
    auto& pipeline = OpMemory<Base>::Shared::control().pipeline;
    typename std::remove_reference_t<decltype(pipeline)>::State state;
    const WorkerId worker = PdlDependency{}.worker_id<Tile::kCluster>();
    const unsigned warp = ptx::warp_index() - 1, lane = thread % kWarp;
    const auto hand_over = [&] {
      __syncwarp();
      if (lane == 0) pipeline.full[state.stage].arrive();
      state.advance();
    };
#pragma unroll 1
    for (int tile = worker.index; tile < order.tiles(); tile += worker.count) {
      const TileWork work = order.work(tile, worker.rank, problem.reversed);
      const int end = work.first_k_block + work.k_blocks;
      Share share(problem.layer, work.column, warp, lane);
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i) share.load(i, work.first_k_block);
      share.load_gamma(work.first_k_block);
#pragma unroll 1
      for (int k_block = work.first_k_block; k_block < end; ++k_block) {
        const int next = min(k_block + 1, end - 1);
        const Vec8<Operand> gamma[2] = {share.gamma[0], share.gamma[1]};
        share.load_gamma(next);
        share.prefetch(min(k_block + kPrefetchedBlocks, end - 1));
        pipeline.empty[state.stage].wait(state.phase ^ 1);
#pragma unroll
        for (int i = 0; i < kWarpStrips; ++i) {
          share.store(i, pipeline.address(state) + Tile::kInputBytes, gamma);
          share.load(i, next);
        }
        ptx::fence_proxy_async_shared();
        hand_over();
      }
      for (int i = 0; i < residual.kStages; ++i) {
        pipeline.empty[state.stage].wait(state.phase ^ 1);
        hand_over();
      }
    }
  }

 private:
  static constexpr int kStrips = Tile::kColumns / kStripColumns, kWarpStrips = ceil_div(kStrips, sm90::kWideningWarps);
  static constexpr int kPrefetchedBlocks = 6;

  // A lane's part of one K block of its warp's strips. A strip past the layer's end repeats the last.
  struct Share {
    const PackedLinear& layer;
    const int first_strip;
    const unsigned warp, lane;
    uint4 codes[kWarpStrips];
    uint2 headers[kWarpStrips];
    Vec8<Operand> gamma[2] = {};

    __device__ __forceinline__ Share(const PackedLinear& layer, int column, unsigned warp, unsigned lane)
        : layer(layer), first_strip(column / kStripColumns), warp(warp), lane(lane) {}

    __device__ __forceinline__ int in_tile(int i) const { return warp + i * sm90::kWideningWarps; }
    __device__ __forceinline__ const unsigned char* strip(int i) const {
      return layer.strip(min(first_strip + in_tile(i), layer.out / kStripColumns - 1));
    }

    __device__ __forceinline__ void load(int i, int k_block) {
      codes[i] = __ldcg(reinterpret_cast<const uint4*>(strip(i) + brick_offset(k_block)) + lane);
      headers[i] = __ldcg(reinterpret_cast<const uint2*>(strip(i) + header_offset(k_block)) + lane / 4);
    }

    __device__ __forceinline__ void load_gamma(int k_block) {
      const auto* own = reinterpret_cast<const Vec8<Operand>*>(layer.gamma() + k_block * kBlockK) + lane % 4 * 2;
      if constexpr (kFolded) gamma[0] = own[0], gamma[1] = own[1];
    }

    // Four lanes take each strip's brick.
    __device__ __forceinline__ void prefetch(int k_block) const {
      if (lane / 4 < kWarpStrips) ptx::prefetch_line_to_l2(strip(lane / 4) + brick_offset(k_block) + lane % 4 * 128);
    }

    __device__ __forceinline__ void store(int i, uint32_t box, const Vec8<Operand> (&factors)[2]) const {
      if (in_tile(i) >= kStrips) return;
      const uint32_t words[4] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const unsigned line = in_tile(i) * kStripColumns + j / 2 * 8 + lane / 4;
        const Vec8<Operand> weights =
            dequantised<kFolded>(words[j], j / 2 ? headers[i].y : headers[i].x, factors[j % 2]);
        ptx::store_shared(box + line * kBoxRowBytes + ((lane % 4 * 2 + j % 2) ^ lane / 4) * 16,
                          reinterpret_cast<const float4&>(weights));
      }
    }
  };
};

}  // namespace gpt2::int4_weights
