// Hopper's GEMM on four-bit weights, for many rows. As in CUTLASS's mixed-input GEMM, the operands are swapped: the
// weights are wgmma's A, which may come from registers, and the rows its N. So each consumer warp dequantises a strip
// of its own, one K block ahead of the tensor cores, and no 16-bit weight passes through shared memory.
//
// A thread ends up with one pair of columns in many rows, so it finishes them as the GEMMs for few rows do.
#pragma once

#include <utility>

#include "../common/epilogue.cuh"
#include "../common/gemm_loads.cuh"
#include "../common/pipeline.cuh"
#include "../ptx/mma.cuh"
#include "../sm90/kernel.cuh"
#include "../sm90/wgmma.cuh"

#if GPT2_INT4_WEIGHTS
namespace gpt2::int4_weights {

// A stage has one group: two K blocks of the rows, each strip's header and bricks, and a folded norm's weight.
template <int kRowCount>
struct MixedInputTile {
  static constexpr int kRows = kRowCount, kStrips = 4 * kConsumers, kColumns = kStrips * kStripColumns, kCluster = 1;
  static constexpr int kInputBytes = kRows * kGroup * sizeof(Operand), kWeightBytes = kStrips * kGroupBytes;
  static constexpr int kGammaOffset = kInputBytes + kWeightBytes, kGammaBytes = kGroup * sizeof(Operand);
  static constexpr int kStageBytes = round_up(kGammaOffset + kGammaBytes, 1024);
};

template <class TileShape, class Epilogue>
struct MixedInputGemm : WarpSpecialised {
  using Tile = TileShape;
  using Pair = typename Epilogue::Pair;
  static constexpr bool kFolded = Pair::kNeedsMoments;

  template <int kBufferBytes>
  struct Control {
    using MainPipeline = Pipeline<std::min(12, kBufferBytes / Tile::kStageBytes), Tile::kStageBytes>;
    MainPipeline pipeline;

    __device__ __forceinline__ void init() { pipeline.init(Tile::kStrips); }
  };

  CUtensorMap input;
  GemmProblem problem;
  Epilogue epilogue;
  int box_rows, tiles_n, tiles;

  // The rows are spread evenly over their tiles, since TMA is slow to fill those past the end with zeros.
  cudaError_t describe() {
    box_rows = round_up(ceil_div(problem.rows, ceil_div(problem.rows, Tile::kRows)), 8);
    tiles_n = ceil_div(problem.layer.out, Tile::kColumns);
    tiles = ceil_div(problem.rows, box_rows) * tiles_n;
    return by_k_block(input, problem.x, problem.rows, problem.layer.in, box_rows, kGroup / kBlockK);
  }

  int ctas() const { return tiles; }

  __device__ __forceinline__ void run() const { sm90::run_op(*this); }

  __device__ __forceinline__ void prefetch_maps() const {
    ptx::prefetch_tensor_map(input);
    problem.layer.prefetch_vectors();
  }

  template <class Control, class Dependency>
  __device__ __forceinline__ void produce(Control& control, const Dependency& dependency) const {
    using State = typename Control::MainPipeline::State;
    const PackedLinear& layer = problem.layer;
    auto& pipeline = control.pipeline;
    State state;
    int early = early_k_blocks<Tile, typename Control::MainPipeline, Dependency>();
#pragma unroll 1
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x, early = 0) {
      const int row = first_row(tile), column = first_column(tile);
      const int strips = min((layer.out - column) / kStripColumns, Tile::kStrips);
      const auto load_weights = [&](State to, int group) {
        const int bytes = strip_bytes(min(layer.in - group * kGroup, kGroup));
        const int others = box_rows * kGroup * sizeof(Operand) + kFolded * Tile::kGammaBytes;
        ptx::Mbarrier& full = pipeline.producer_acquire(to, strips * bytes + others);
        const unsigned char* from = layer.strip(column / kStripColumns) + group * kGroupBytes;
#pragma unroll
        for (int strip = 0; strip < Tile::kStrips; ++strip, from += layer.strip_bytes()) {
          const uint32_t own = pipeline.address(to) + Tile::kInputBytes + strip * kGroupBytes;
          if (strip < strips) ptx::bulk_load(own, full, from, bytes);
        }
        if constexpr (kFolded) {
          ptx::bulk_load(pipeline.address(to) + Tile::kGammaOffset, full, layer.gamma() + group * kGroup,
                         Tile::kGammaBytes);
        }
      };
      const auto load_input = [&](State to, int group) {
        ptx::tma_load_rows(pipeline.address(to), pipeline.full[to.stage], input, {row, group * kGroup / kBlockK});
      };
      load_k_blocks(state, groups(), early, load_weights, ptx::pdl_wait, load_input);
    }
    dependency.on_loads_issued();
  }

  template <class Control, class Dependency>
  __device__ __forceinline__ void consume(Control& control, const Dependency&, int) const {
    const unsigned strip = ptx::warp_index() - 4, lane = threadIdx.x % kWarp;
    typename Control::MainPipeline::State state;
    ptx::pdl_wait();
#pragma unroll 1
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      float acc[Tile::kRows / 2] = {};
      mainloop(acc, control.pipeline, state, strip, lane);
      const int column = first_column(tile) + strip * kStripColumns + lane / 4 * 2;
      if (column >= problem.layer.out) continue;
      const int top = first_row(tile), end = min(top + box_rows, problem.rows);
#pragma unroll
      for (int first = 0; first < Tile::kRows / 4; first += kBatch) {
        finish(acc + 2 * first, top + 4 * first + lane % 4 * 2, end, column, std::make_integer_sequence<int, kBatch>{});
      }
    }
  }

 private:
  // How many pairs' loads are in flight together: as many as there are registers for.
  static constexpr int kBatch = std::min(Tile::kRows / 4, kFolded && sizeof(Pair) >= 32 ? 8 : 16);
  static constexpr int kSteps = kBlockK / sm90::kWgmmaK;

  __device__ __forceinline__ int groups() const { return ceil_div(problem.layer.in, kGroup); }
  __device__ __forceinline__ int first_row(unsigned tile) const { return tile / tiles_n * box_rows; }
  __device__ __forceinline__ int first_column(unsigned tile) const { return tile % tiles_n * Tile::kColumns; }

  // A short last group is multiplied whole: any bits are finite codes, and the rows and the norm's weight are zero
  // there.
  template <class Pipeline>
  __device__ __forceinline__ void mainloop(float (&acc)[Tile::kRows / 2], Pipeline& pipeline,
                                           typename Pipeline::State& state, unsigned strip, unsigned lane) const {
    auto previous = state;
    uint32_t operands[2][kSteps][4];
    const int count = groups();
    __builtin_assume(count > 0);
    ptx::fence_operand(acc);
#pragma unroll 1
    for (int group = 0; group < count; ++group) {
      const uint32_t stage = pipeline.address(state);
      pipeline.consumer_wait(state);
#pragma unroll
      for (int k_block = 0; k_block < 2; ++k_block) {
        const uint32_t rows = stage + k_block * box_rows * kBoxRowBytes;
        dequantise(operands[k_block], stage, strip, k_block, lane);
        sm90::wgmma_fence();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          sm90::wgmma(acc, operands[k_block][step], sm90::SmemDescriptor(rows, step * sm90::kKMajorStep));
        }
        sm90::wgmma_commit();
        sm90::wgmma_wait<1>();
        if (k_block == 0 && group) pipeline.consumer_release(previous);
      }
      previous = state;
      state.advance();
    }
    sm90::wgmma_wait<0>();
    ptx::fence_operand(acc);
    pipeline.consumer_release(previous);
  }

  // wgmma gives a lane inputs 2 (lane mod 4) and the next of every eight, so each lane of a quad reads all four pieces.
  __device__ __forceinline__ static void dequantise(uint32_t (&operands)[kSteps][4], uint32_t stage, unsigned strip,
                                                    int k_block, unsigned lane) {
    const uint32_t group = stage + Tile::kInputBytes + strip * kGroupBytes;
    const float2 headers = ptx::load_shared_pair(group + header_offset(lane / 4));
    Vec8<Operand> pieces[4];
    ptx::MmaOperand gammas[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) pieces[i] = ptx::load_shared(group + piece_offset(k_block, lane / 4, i));
#pragma unroll
    for (int i = 0; i < 2 * kFolded; ++i) {  // a quarter's eight rows are all the same eight values
      const uint32_t row = stage + Tile::kGammaOffset + (8 * k_block + 4 * i + lane / 8) * sizeof(Vec8<Operand>);
      gammas[i] = ptx::ldmatrix<false>(__cvta_shared_to_generic(row));
    }
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int word = i / 2, half = i % 2;
      const uint32_t header = __float_as_uint(half ? headers.y : headers.x);
      const uint32_t scale = __byte_perm(header, 0, 0x1010), zero = __byte_perm(header, 0, 0x3232);
      const uint32_t codes = biased_codes(pieces[word % 4].words[2 * half + word / 4], lane % 4);
      const uint32_t weights = product(difference(codes, zero), scale);
      operands[i / 4][i % 4] = kFolded ? product(weights, gammas[word / 4].quarters[word % 4]) : weights;
    }
#pragma unroll
    for (auto& step : operands) ptx::fence_operand(step);
  }

  // `first` is this thread's first row among those of `acc`, and `end` the tile's.
  template <int... kIndices>
  __device__ __forceinline__ void finish(const float* acc, int first, int end, int column,
                                         std::integer_sequence<int, kIndices...>) const {
    const int rows[] = {first + kIndices / 2 * 8 + kIndices % 2 ...};
    Pair pairs[] = {Pair(epilogue, problem.layer, min(rows[kIndices], end - 1), column)...};
    Moments moments[sizeof...(kIndices)] = {};
#pragma unroll
    for (int i = 0; i < sizeof...(kIndices); ++i) {
      pairs[i].fetch(true);
      if constexpr (kFolded) moments[i] = epilogue.source.data[min(rows[i], end - 1)];
    }
#pragma unroll
    for (int i = 0; i < sizeof...(kIndices); ++i) {
      if (rows[i] < end) pairs[i].finish({acc[i / 2 * 4 + i % 2], acc[i / 2 * 4 + 2 + i % 2]}, moments[i]);
    }
  }
};

}  // namespace gpt2::int4_weights
#endif
