// The GEMM for few rows and large weights, as in the decode of a large model, where the time is the weights' way from
// memory. Its aim is that they never stop streaming, across kernel boundaries too.
//
// It is persistent, with a producer warp that feeds the consumer warps through a TMA pipeline. With most tiles a CTA
// takes under half an SM's shared memory, so the next GEMM's starts beside it, fills its own stages with weights and
// prefetches more of them to L2. Those loads keep the memory busy while one kernel drains and the next waits. The
// arithmetic is the skinny GEMM's, and the weights' format is a part that plugs in (streaming_weights.cuh).
#pragma once

#include "../pipeline.cuh"
#include "streaming_weights.cuh"

#ifndef GPT2_STREAM_AHEAD_KB
#define GPT2_STREAM_AHEAD_KB 64  // of weights that a CTA prefetches to L2 before its wait, beyond its stages
#endif

namespace gpt2 {

template <class Tile, template <class, bool> class Format, class Epilogue>
struct StreamingGemm {
  using Pair = typename Epilogue::Pair;
  using OfWarps = typename Tile::OfWarps;
  using Weights = Format<Tile, Pair::kNeedsMoments>;
  using Accumulator = SkinnyAccumulator<OfWarps, Pair::kNeedsMoments>;
  static constexpr int kWarps = Tile::kWarpsN * Tile::kWarpsK, kConsumerThreads = kWarps * kWarp;
  static constexpr int kCtaThreads = kConsumerThreads + kWarp, kCtasPerSm = Tile::kCtasPerSm;
  static constexpr int kSumBytes = kWarps * Accumulator::kWarpBytes;
  static constexpr int kStageBytes = round_up(Tile::kInputBytes + Weights::kBytes, 1024);
  static constexpr int kStages = std::min(8, ((kCtasPerSm > 1 ? 102 : 226) * 1024 - kSumBytes) / kStageBytes);
  using MainPipeline = Pipeline<kStages, kStageBytes>;

  struct Control {
    MainPipeline pipeline;
    float2 sums[kSumBytes / sizeof(float2)];
  };
  using Shared = SharedMemory<MainPipeline::kEnd, Control>;

  CUtensorMap input;
  Weights weights;
  GemmProblem problem;
  Epilogue epilogue;
  int box_rows, tiles_m, tiles;

  cudaError_t describe() {
    box_rows = std::min(problem.rows, Tile::kMaxRows);
    tiles_m = ceil_div(problem.rows, box_rows);
    tiles = tiles_m * ceil_div(problem.layer.out, Tile::kColumns);
    GPT2_TRY(weights.describe(problem.layer));
    return by_k_block(input, problem.x, problem.rows, problem.layer.in, box_rows, Tile::kKBlocks);
  }

  __device__ __forceinline__ void run() const {
    Control& control = Shared::control();
    const int warp = ptx::warp_index();
    if (warp == 0 && ptx::elect_one()) control.pipeline.init(kWarps);
    if (warp == 1 && ptx::elect_one()) ptx::prefetch_tensor_map(input);
    ptx::sync_mbarrier_init<1>();
    ptx::pdl_launch_dependents();
    if (warp < kWarps) {
      consume(control, warp);
    } else if (ptx::elect_one()) {
      produce(control.pipeline);
    }
  }

 private:
  // A place in this CTA's stream of stages.
  struct Cursor {
    unsigned tile = blockIdx.x;
    int k_block = 0;
  };

  __device__ __forceinline__ int first_row(unsigned tile) const { return tile % tiles_m * box_rows; }
  __device__ __forceinline__ int first_column(unsigned tile) const { return tile / tiles_m * Tile::kColumns; }

  __device__ __forceinline__ void advance(Cursor& cursor) const {
    cursor.k_block += Tile::kKBlocks;
    if (cursor.k_block * kBoxWidth >= problem.layer.in) cursor = {cursor.tile + gridDim.x, 0};
  }

  __device__ __forceinline__ void produce(MainPipeline& pipeline) const {
    const PackedLinear& layer = problem.layer;
    const auto load_weights = [&](typename MainPipeline::State state, Cursor cursor) {
      const int2 at = {first_column(cursor.tile), cursor.k_block};
      ptx::Mbarrier& full = pipeline.producer_acquire(state, weights.bytes(layer, at) + box_rows * Tile::kRowBytes);
      const auto eviction = tiles_m == 1 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
      weights.load(pipeline.address(state) + Tile::kInputBytes, full, layer, at, eviction);
    };
    Cursor ahead;
#pragma unroll 1
    for (int i = 0; i < kStages + GPT2_STREAM_AHEAD_KB * 1024 / Weights::kBytes && ahead.tile < tiles;
         ++i, advance(ahead)) {
      if (i < kStages) load_weights({i, 0}, ahead);
      if (i >= kStages) weights.prefetch(layer, {first_column(ahead.tile), ahead.k_block});
    }
    ptx::pdl_wait();
    typename MainPipeline::State state;
    Cursor cursor;
#pragma unroll 1
    for (int i = 0; cursor.tile < tiles; ++i, advance(cursor), state.advance()) {
      if (i >= kStages) load_weights(state, cursor);
      ptx::tma_load_rows(pipeline.address(state), pipeline.full[state.stage], input,
                         {first_row(cursor.tile), cursor.k_block}, ptx::Eviction::kNormal);
    }
  }

  // One of a tile's pairs of outputs.
  struct Output {
    Pair pair;
    unsigned row, column;  // within the tile
    bool exists;
  };

  __device__ __forceinline__ Output output(unsigned tile, unsigned index) const {
    const unsigned row = index / (Tile::kColumns / 2), column = index % (Tile::kColumns / 2) * 2;
    const unsigned token = first_row(tile) + row, packed = first_column(tile) + column;
    const bool exists = row < box_rows && token < problem.rows && packed < problem.layer.out;
    const int own = exists ? packed / kGroupColumns * kGroupColumns + permuted(packed % kGroupColumns) : 0;
    return {Pair(epilogue, problem.layer, exists ? token : 0, own), row, column, exists};
  }

  __device__ __forceinline__ void consume(Control& control, int warp) const {
    const unsigned lane = threadIdx.x % kWarp;
    const uint32_t sums = ptx::shared_address(control.sums);
    const auto finish = [&](const Output& own) {
      const uint32_t of_warps = sums + own.column / OfWarps::kColumns * Tile::kWarpsK * Accumulator::kWarpBytes;
      if (own.exists)
        Accumulator::finish(own.pair, of_warps + own.row * Accumulator::kRowBytes, own.column % OfWarps::kColumns);
    };
    typename MainPipeline::State state;
#pragma unroll 1
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      Output first = output(tile, threadIdx.x);
      ptx::pdl_wait();
      first.pair.fetch(first.exists);
      Accumulator acc;
#pragma unroll 1
      for (int left = problem.layer.in / kBoxWidth; left > 0; left -= Tile::kKBlocks, state.advance()) {
        control.pipeline.consumer_wait(state);
        const int k_block = warp % Tile::kWarpsK * 2;
        if (k_block + 1 < left) {
          multiply<2>(acc, control.pipeline.address(state), warp / Tile::kWarpsK, k_block, lane);
        } else if (k_block < left) {
          multiply<1>(acc, control.pipeline.address(state), warp / Tile::kWarpsK, k_block, lane);
        }
        __syncwarp();
        control.pipeline.consumer_release(state);
      }
      ptx::named_sync(1, kConsumerThreads);  // the last tile's sums have been read
      acc.store(sums + warp * Accumulator::kWarpBytes + lane % 4 * 2 * Accumulator::kRowBytes, lane);
      ptx::named_sync(1, kConsumerThreads);
      finish(first);
      if constexpr (Tile::kMaxRows * Tile::kColumns / 2 > kConsumerThreads) {
#pragma unroll 2
        for (int index = threadIdx.x + kConsumerThreads; index < box_rows * Tile::kColumns / 2;
             index += kConsumerThreads) {
          Output later = output(tile, index);
          later.pair.fetch(later.exists);
          finish(later);
        }
      }
    }
  }

  // kBlocks K blocks of a stage from `first` on, for the warp's strips. Rows that the box lacks repeat its last.
  template <int kBlocks>
  __device__ __forceinline__ void multiply(Accumulator& acc, uint32_t stage, int warp_n, int first,
                                           unsigned lane) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      StripShare shares[Tile::kStrips];
#pragma unroll
      for (int m = 0; m < Tile::kStrips; ++m)
        shares[m] = Weights::read(stage + Tile::kInputBytes, warp_n * Tile::kStrips + m, first + block, lane);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        SkinnyOperands<OfWarps> operands;
        Vec8<Operand> x[1][OfWarps::kMmasN];
#pragma unroll
        for (int i = 0; i < 2 * Tile::kStrips; ++i) {
          const uint32_t *upper = shares[i / 2].upper[chunk].words + i % 2 * 2,
                         *lower = shares[i / 2].lower[chunk].words + i % 2 * 2;
          operands[0][i / 2][i % 2] = {upper[0], lower[0], upper[1], lower[1]};
        }
#pragma unroll
        for (int n = 0; n < OfWarps::kMmasN; ++n) {
          x[0][n] =
              read_line(stage, (first + block) * box_rows + min(8 * n + int(lane) / 4, box_rows - 1), chunk, lane);
        }
        acc.multiply(operands, x);
      }
    }
  }
};

template <class Kernel, class Tile, template <class, bool> class Format, class Epilogue>
cudaError_t launch_streaming_gemm(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  using Op = StreamingGemm<Tile, Format, Epilogue>;
  Op op = {{}, {}, problem, epilogue};
  GPT2_TRY(op.describe());
  Launch how = {unsigned(ceil_div(op.tiles, ceil_div(op.tiles, problem.sms))), Op::kCtaThreads, stream};
  how.shares_sm = true;
  return launch<Kernel::template of<Op>, Op::Shared::kBytes>(how, op);
}

}  // namespace gpt2
