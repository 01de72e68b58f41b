// The GEMM for few rows and large weights, as in the decode of a large model, where the time is the weights' way from
// memory. Its aim is that they never stop streaming, across kernel boundaries too.
//
// It is persistent, with a producer warp that feeds four consumer warps through a TMA pipeline. A CTA takes under half
// an SM's shared memory, so the next GEMM's starts beside it, fills its own stages with weights and prefetches more of
// them to L2. Those loads keep the memory busy while one kernel drains and the next waits. The arithmetic is the skinny
// GEMM's.
#pragma once

#include "../pipeline.cuh"
#include "../tensor_map.cuh"
#include "skinny_gemm.cuh"

#ifndef GPT2_STREAM_AHEAD
#define GPT2_STREAM_AHEAD 4
#endif
#ifndef GPT2_STREAM_KB
#define GPT2_STREAM_KB 96
#endif

namespace gpt2 {

// A stage has 512 values along K, of 16 columns and then of up to kMaxRows rows. Each is one box of eight K blocks.
template <int kMaxRows>
struct StreamingTile : SkinnyTile<round_up(kMaxRows, 8), 16, 512, 4, 2> {
  static constexpr int kKBlocks = StreamingTile::kTileK / kBoxWidth;
  static constexpr int kRowBytes = kKBlocks * kBoxRowBytes;
  static constexpr int kWeightBytes = StreamingTile::kColumns * kRowBytes;
  static constexpr int kStageBytes = kWeightBytes + kMaxRows * kRowBytes;
  static constexpr int kStages = GPT2_STREAM_KB * 1024 / kStageBytes;
  static constexpr int kPrefetchedStages = GPT2_STREAM_AHEAD;
};

template <class Tile, class Epilogue>
struct StreamingGemm {
  using Pair = typename Epilogue::Pair;
  using Accumulator = SkinnyAccumulator<Tile, Pair::kNeedsMoments>;
  using MainPipeline = Pipeline<Tile::kStages, Tile::kStageBytes>;
  static constexpr int kConsumerThreads = Tile::kWarps * kWarp;
  static constexpr int kCtaThreads = kConsumerThreads + kWarp, kCtasPerSm = Tile::kCtasPerSm;

  struct Control {
    MainPipeline pipeline;
    float2 sums[Tile::kWarps * Accumulator::kWarpBytes / sizeof(float2)];
  };
  using Shared = SharedMemory<MainPipeline::kEnd, Control>;

  CUtensorMap weight, input;
  GemmProblem problem;
  Epilogue epilogue;

  cudaError_t describe() {
    const auto by_k_block = [&](CUtensorMap& map, const Operand* data, cuuint64_t rows, cuuint32_t box_rows) {
      const cuuint64_t depth = problem.layer.in;
      return encode_map(map, data, {kBoxWidth, rows, depth / kBoxWidth}, {depth * sizeof(Operand), kBoxRowBytes},
                        {kBoxWidth, box_rows, Tile::kKBlocks});
    };
    GPT2_TRY(by_k_block(weight, problem.layer.weight(), problem.layer.out, Tile::kColumns));
    return by_k_block(input, problem.x, problem.rows, problem.rows);
  }

  __device__ __forceinline__ void run() const {
    Control& control = Shared::control();
    const int warp = ptx::warp_index();
    if (warp == 0 && ptx::elect_one()) control.pipeline.init(Tile::kWarps);
    if (warp == 1 && ptx::elect_one()) ptx::prefetch_tensor_map(weight);
    if (warp == 2 && ptx::elect_one()) ptx::prefetch_tensor_map(input);
    ptx::sync_mbarrier_init<1>();
    ptx::pdl_launch_dependents();
    if (warp < Tile::kWarps) {
      consume(control, warp);
    } else if (ptx::elect_one()) {
      produce(control.pipeline);
    }
  }

 private:
  // A place in this CTA's stream of weights.
  struct Cursor {
    int2 at = {int(blockIdx.x) * Tile::kColumns, 0};  // a tile's first column, and a stage's first K block

    __device__ __forceinline__ bool is_inside(const PackedLinear& layer) const { return at.x < layer.out; }

    __device__ __forceinline__ void advance(const PackedLinear& layer) {
      at.y += Tile::kKBlocks;
      if (at.y * kBoxWidth >= layer.in) at = {at.x + int(gridDim.x) * Tile::kColumns, 0};
    }
  };

  __device__ __forceinline__ void produce(MainPipeline& pipeline) const {
    const PackedLinear& layer = problem.layer;
    const auto load_weight = [&](typename MainPipeline::State state, Cursor cursor) {
      ptx::Mbarrier& full = pipeline.producer_acquire(state, Tile::kWeightBytes + problem.rows * Tile::kRowBytes);
      ptx::tma_load_rows(pipeline.address(state), full, weight, cursor.at, ptx::Eviction::kFirst);
    };
    Cursor ahead;
#pragma unroll 1
    for (int i = 0; i < Tile::kStages + Tile::kPrefetchedStages && ahead.is_inside(layer); ++i, ahead.advance(layer)) {
      if (i < Tile::kStages) load_weight({i, 0}, ahead);
      if (i >= Tile::kStages) ptx::prefetch_rows_to_l2(weight, ahead.at);
    }
    ptx::pdl_wait();
    typename MainPipeline::State state;
    Cursor cursor;
#pragma unroll 1
    for (int i = 0; cursor.is_inside(layer); ++i, cursor.advance(layer), state.advance()) {
      if (i >= Tile::kStages) load_weight(state, cursor);
      ptx::tma_load_rows(pipeline.address(state) + Tile::kWeightBytes, pipeline.full[state.stage], input,
                         {0, cursor.at.y}, ptx::Eviction::kNormal);
    }
  }

  __device__ __forceinline__ void consume(Control& control, int warp) const {
    const PackedLinear& layer = problem.layer;
    const unsigned lane = threadIdx.x % kWarp;
    const unsigned row = threadIdx.x / (Tile::kColumns / 2), column = threadIdx.x % (Tile::kColumns / 2) * 2;
    const bool finishes = row < problem.rows;
    const uint32_t sums = ptx::shared_address(control.sums);
    typename MainPipeline::State state;
#pragma unroll 1
    for (unsigned left = blockIdx.x * Tile::kColumns; left < layer.out; left += gridDim.x * Tile::kColumns) {
      Pair pair(epilogue, layer, row, left / kGroupColumns * kGroupColumns + permuted(left % kGroupColumns + column));
      ptx::pdl_wait();
      pair.fetch(finishes);
      Accumulator acc;
#pragma unroll 1
      for (int k = 0; k < layer.in; k += Tile::kTileK, state.advance()) {
        control.pipeline.consumer_wait(state);
        multiply(acc, control.pipeline.address(state), warp, lane);
        __syncwarp();
        control.pipeline.consumer_release(state);
      }
      ptx::named_sync(1, kConsumerThreads);  // the last tile's sums have been read
      acc.store(sums + warp * Accumulator::kWarpBytes + lane % 4 * 2 * Accumulator::kRowBytes, lane);
      ptx::named_sync(1, kConsumerThreads);
      if (finishes) Accumulator::finish(pair, sums + row * Accumulator::kRowBytes, column);
    }
  }

  // A warp takes two K blocks of the stage. A lane takes every other 16 bytes of a row, so that under the swizzle the
  // two rows which are read together lie on different banks.
  __device__ __forceinline__ void multiply(Accumulator& acc, uint32_t stage, int warp, unsigned lane) const {
    SkinnyOperands<Tile> weights;
    Vec8<Operand> x[Tile::kChunks][Tile::kMmasN];
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const auto load = [&](uint32_t box, int box_rows, unsigned row) {
        const unsigned line = (2 * warp + chunk / 2) * box_rows + row;
        return ptx::load_shared(box + line * kBoxRowBytes + ((lane % 4 * 2 + chunk % 2) ^ line % 8) * 16);
      };
      const Vec8<Operand> upper = load(stage, Tile::kColumns, lane / 4),
                          lower = load(stage, Tile::kColumns, lane / 4 + 8);
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        weights[chunk][0][i / 2] = {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]};
#pragma unroll
      for (int n = 0; n < Tile::kMmasN; ++n) {
        x[chunk][n] = load(stage + Tile::kWeightBytes, problem.rows, min(8 * n + lane / 4, problem.rows - 1));
      }
    }
    acc.multiply(weights, x);
  }
};

template <class Kernel, int kMaxRows, class Epilogue>
cudaError_t launch_streaming_tile(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  using Tile = StreamingTile<kMaxRows>;
  using Op = StreamingGemm<Tile, Epilogue>;
  Op op = {{}, {}, problem, epilogue};
  GPT2_TRY(op.describe());
  const int tiles = problem.layer.out / Tile::kColumns;
  Launch how = {unsigned(ceil_div(tiles, ceil_div(tiles, problem.sms))), Op::kCtaThreads, stream};
  how.shares_sm = true;
  return launch<Kernel::template of<Op>, Op::Shared::kBytes>(how, op);
}

template <class Kernel, class Epilogue>
cudaError_t launch_streaming_gemm(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  if (problem.rows <= 2) return launch_streaming_tile<Kernel, 2>(problem, epilogue, stream);
  if (problem.rows <= 8) return launch_streaming_tile<Kernel, 8>(problem, epilogue, stream);
  return launch_streaming_tile<Kernel, 16>(problem, epilogue, stream);
}

#ifndef GPT2_STREAM_WIDTH
#define GPT2_STREAM_WIDTH 1664
#endif

// It goes by the block's width, as `is_skinny` does.
inline bool is_streamed(const GemmProblem& problem) {
  return problem.rows <= 16 && std::min(problem.layer.in, problem.layer.out) >= GPT2_STREAM_WIDTH;
}

}  // namespace gpt2
