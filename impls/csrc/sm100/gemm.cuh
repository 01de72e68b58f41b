// The Blackwell GEMM: persistent and warp-specialised, with one CTA an SM.
//
//   producer ──► pipeline in shared memory ──► MMA warp ──► two accumulators in tensor memory ──► consumers
//
// While the tensor core fills one accumulator, the consumers run the other's epilogue, and then make this tile's
// initial values from the bias, the residual or a LayerNorm's moments. The epilogues are Hopper's, in
// common/epilogue.cuh.
#pragma once

#include <algorithm>

#include "../common/epilogue.cuh"
#include "../common/gemm_loads.cuh"
#include "../common/pipeline.cuh"
#include "../common/split_k.cuh"
#include "kernel.cuh"

namespace gpt2::sm100 {

// The columns of a tile that the consumers take at once, as an epilogue sees them.
template <int kSliceN, int kSplitCtas, bool kReadsInput>
struct TileSlice {
  static constexpr int kColumns = kSliceN, kGroups = kColumns / kGroupColumns;
  static constexpr int kSplitK = kSplitCtas;
  static constexpr int kTeamSize = kConsumers;
  static constexpr int kWarpStride = ConsumerLayout::kWarpStride;
  static constexpr int kThreadRows = 2;
  static constexpr bool kInitOverlapsMainloop = true;
  static constexpr bool kHasSpareRegisters = kReadsInput;  // which makes a folded LayerNorm wait for its moments
};

// A CTA has 128 rows. A cluster is either a pair, which multiplies 256 rows and loads each weight once, or kSplitK CTAs
// that split one tile's K.
//
// With kConsumersRead, the consumers see each K block of activations too, and take a LayerNorm's moments from it. The
// main loop then needs them, so an epilogue overlaps little of it.
template <int kTileN, int kPairCtas = 1, int kSplitCtas = 1, bool kConsumersRead = false>
struct GemmTile {
  static constexpr int kRows = kTmemLanes;
  static constexpr int kColumns = kTileN;
  static constexpr int kMmaCtas = kPairCtas, kCtasM = kPairCtas;
  static constexpr int kSplitK = kSplitCtas;
  static constexpr int kCluster = kMmaCtas * kSplitK;
  static constexpr bool kReadsInput = kConsumersRead;
  static constexpr int kInputBytes = kRows * kBoxRowBytes;
  static constexpr int kWeightBytes = kColumns / kMmaCtas * kBoxRowBytes;
  static constexpr int kStageBytes = kInputBytes + kWeightBytes;
  static constexpr uint32_t kInstruction = instruction_descriptor<LinearOperand>(kRows * kMmaCtas, kColumns);
  using Slice = TileSlice<(kColumns == 256 ? 128 : kColumns), kSplitK, kReadsInput>;  // 256 at once would spill
  static_assert(kColumns % kGroupColumns == 0 && 2 * kColumns <= kTmemColumns);
  static_assert((kSplitK == 1 && !kReadsInput) || Slice::kColumns == kColumns);
  static_assert(kMmaCtas == 1 || (kMmaCtas == 2 && kSplitK == 1));
};

// A GEMM's control block in shared memory. In a pair, the even CTA's `full` and `drained` barriers serve both, and the
// MMA warp passes `full` on to the odd CTA if its consumers read the input.
template <class Tile, int kBufferBytes>
struct GemmControl {
  static constexpr int kMaxStages = 12, kAccumulators = 2;
  using MainPipeline = Pipeline<std::min(kMaxStages, kBufferBytes / Tile::kStageBytes), Tile::kStageBytes>;
  using AccumulatorState = PipelineState<kAccumulators>;

  SplitKReduction<typename Tile::Slice> split_k;
  MainPipeline pipeline;
  ptx::Mbarrier filled[kAccumulators], drained[kAccumulators];
  TensorCore<Tile::kMmaCtas> core;

  __device__ __forceinline__ void init() {
    const bool is_even = blockIdx.x % Tile::kMmaCtas == 0;
    pipeline.init(1 + Tile::kReadsInput * kConsumerWarps, is_even ? Tile::kMmaCtas : 1);  // 1 is the commit
    split_k.init();
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) {
      filled[i].init(1);
      drained[i].init(kConsumerWarps * Tile::kMmaCtas);
    }
  }
};

template <class TileShape, class Epilogue>
struct Gemm : WarpSpecialised {
  using Tile = TileShape;
  template <int kBufferBytes>
  using Control = GemmControl<Tile, kBufferBytes>;

  GemmOperands<Tile> operands;
  GemmProblem problem = {nullptr, 0, {}, {}, 0};
  TileOrder<Tile> order;
  Epilogue epilogue;

  cudaError_t describe(const GemmProblem& given, const Epilogue& given_epilogue) {
    problem = given;
    order = TileOrder<Tile>(given);
    epilogue = given_epilogue;
    return order.k_blocks < Tile::kSplitK ? cudaErrorInvalidValue : operands.describe(problem);
  }

  int ctas() const { return order.tiles() * Tile::kCluster; }  // with one tile each

  __device__ __forceinline__ void run() const { run_op(*this); }

  __device__ __forceinline__ void prefetch_maps() const { operands.prefetch(); }

  // Returns when every stage is free, after which no commit is on its way to this CTA's pipeline.
  template <class Control, class Dependency>
  __device__ __forceinline__ void produce(Control& control, const Dependency& dependency, WorkerId worker) const {
    using State = typename Control::MainPipeline::State;
    constexpr int kOwnColumns = Tile::kColumns / Tile::kMmaCtas;
    const int pair_rank = worker.rank % Tile::kMmaCtas;
    auto& pipeline = control.pipeline;
    State state;
    int early = early_k_blocks<Tile, typename Control::MainPipeline, Dependency>();
    for_each_tile(worker, [&](TileWork work, int) {
      const int rows = problem.rows - work.row;
      const int columns = problem.layer.out - work.column;
      const int skipped = pair_rank * kOwnColumns;
      const auto load = [&](const auto& matrix, State to, int offset, int k_block, int row, int left, auto eviction) {
        if (left <= 0) return;
        control.core.load_box(pipeline.address(to) + offset, pipeline.full[to.stage], matrix.map_for(left),
                              (work.first_k_block + k_block) * kBoxWidth, row, eviction, matrix.bytes_for(left));
      };
      const auto load_weight = [&](State to, int k_block) {
        if (pair_rank == 0) {
          const int box_rows = min(rows, Tile::kRows * Tile::kMmaCtas) + min(columns, Tile::kColumns);
          pipeline.producer_acquire(to, box_rows * kBoxRowBytes);
        } else {  // it arrives even with nothing to load, or the pipeline could go round without it
          pipeline.empty[to.stage].wait(to.phase ^ 1);
          pipeline.full[to.stage].arrive_in_cta(0);
        }
        load(operands.weight, to, Tile::kInputBytes, k_block, work.column + skipped, columns - skipped,
             ptx::Eviction::kNormal);
      };
      const auto load_input = [&](State to, int k_block) {
        load(operands.input, to, 0, k_block, work.row, rows, problem.eviction);
      };
      const auto wait_for_input = [&] { dependency.wait_for_rows(work.row, work.row + Tile::kRows); };
      load_k_blocks(state, work.k_blocks, early, load_weight, wait_for_input, load_input);
      early = 0;
    });
    pipeline.producer_tail(state);
  }

  // Returns when both accumulators are drained, after which no consumer's arrival is on its way to this CTA.
  template <class Control>
  __device__ __forceinline__ void multiply(Control& control, WorkerId worker) const {
    auto& core = control.core;
    typename Control::MainPipeline::State state;
    typename Control::AccumulatorState accumulator;
    for_each_tile(worker, [&](TileWork work, int) {
      core.acquire(control.drained[accumulator.stage], accumulator.phase ^ 1);
#pragma unroll 1
      for (int k_block = 0; k_block < work.k_blocks; ++k_block) {
        const uint32_t stage = control.pipeline.address(state);
        core.acquire(control.pipeline.full[state.stage], state.phase);
#pragma unroll
        for (int k = 0; k < kBoxRowBytes; k += kKMajorStep) {
          core.template mma<LinearOperand>(accumulator.stage * Tile::kColumns, SmemDescriptor(stage, k),
                                           SmemDescriptor(stage, Tile::kInputBytes + k), Tile::kInstruction,
                                           k_block || k);
        }
        core.commit(control.pipeline.empty[state.stage]);
        if constexpr (Tile::kReadsInput && Tile::kMmaCtas > 1) {
          __syncwarp();
          if (threadIdx.x % kWarp == 0) control.pipeline.full[state.stage].arrive_in_cta(1);
        }
        state.advance();
      }
      core.commit(control.filled[accumulator.stage]);
      accumulator.advance();
    });
    for (int i = 0; i < Control::kAccumulators; ++i) {
      core.acquire(control.drained[accumulator.stage], accumulator.phase ^ 1);
      accumulator.advance();
    }
  }

  template <class Control>
  __device__ __forceinline__ void consume(Control& control, WorkerId worker, int warp, int consumer) const {
    using Slice = typename Tile::Slice;
    const uint32_t origin = ConsumerLayout::origin(warp, consumer);
    typename Control::MainPipeline::State state;
    typename Control::AccumulatorState accumulator;
    uint32_t round = 0;
    ptx::pdl_wait();
    for_each_tile(worker, [&](TileWork work, int tile) {
      const int columns = min(problem.layer.out - work.column, Tile::kColumns);
      bool is_last;
      int left = 0;
#pragma unroll 1
      do {
        is_last = Slice::kColumns == Tile::kColumns || left + Slice::kColumns >= columns;
        const Fragment<Slice> fragment(work.row + consumer * ConsumerLayout::kConsumerStride, work.column + left,
                                       worker.rank, problem.rows, problem.layer.out);
        typename Epilogue::template Thread<Slice> thread(epilogue, problem.layer, fragment);
        Accumulator<Slice> acc;
        acc.for_each_vec([&](int row, int group, float (&values)[8]) { thread.init(row, group, values); });
        acc.fence_operands();
        if constexpr (Tile::kReadsInput) read_input(thread, control.pipeline, state, work.k_blocks, consumer);

        if (left == 0) control.core.acquire(control.filled[accumulator.stage], accumulator.phase);
        add_products(acc, control.core, origin + accumulator.stage * Tile::kColumns + left);
        if (is_last) release(control.core, control.drained[accumulator.stage]);
        thread.after_products(acc);

        control.split_k.reduce(acc, fragment, round, tile + worker.count < order.tiles());
        acc.for_each_vec([&](int row, int group, float (&values)[8]) { thread.finish(row, group, values); });
        thread.after_tile(acc);
        left += Slice::kColumns;
      } while (!is_last);
      accumulator.advance();
      ++round;
    });
  }

 private:
  template <class Thread, class Pipeline>
  __device__ __forceinline__ static void read_input(Thread& thread, Pipeline& pipeline, typename Pipeline::State& state,
                                                    int k_blocks, int consumer) {
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      pipeline.consumer_wait(state);
      const uint32_t input = pipeline.address(state) + consumer * ConsumerLayout::kConsumerStride * kBoxRowBytes;
#pragma unroll
      for (int step = 0; step < 4; ++step) thread.on_input(load_input<ConsumerLayout>(input, step));
      ptx::fence_proxy_async_shared();  // orders the reads before TMA's next write here
      __syncwarp();
      pipeline.consumer_release(state);
      state.advance();
    }
    thread.after_mainloop();
  }

  template <class Slice, class Core>
  __device__ __forceinline__ static void add_products(Accumulator<Slice>& acc, Core& core, uint32_t address) {
    constexpr int kCount = Slice::kGroups % 2 ? 16 : 32;
#pragma unroll
    for (int first = 0; first < Slice::kColumns / 2; first += kCount) {
      float products[kCount];
      core.load(products, address + 2 * first);
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc.registers[0][first + i] += products[i];
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(WorkerId worker, Visit visit) const {
#pragma unroll 1
    for (int tile = worker.index; tile < order.tiles(); tile += worker.count) {
      visit(order.work(tile, worker.rank, problem.reversed), tile);
    }
  }
};

}  // namespace gpt2::sm100
