// The Hopper GEMM: persistent and warp-specialised, with one CTA an SM, in which a producer warp feeds two consumer
// warpgroups through a TMA pipeline.
//
// The producer runs ahead across tile boundaries, and loads its first weights before its input is ready.
// gemm_mainloop.cuh has the loop over K, common/epilogue.cuh what surrounds it, and gemm_tiles.cuh picks the tile.
#pragma once

#include <algorithm>

#include "../common/epilogue.cuh"
#include "../common/split_k.cuh"
#include "kernel.cuh"
#include "residual.cuh"

namespace gpt2::sm90 {

// A GEMM's control block in shared memory, for a pipeline whose stages fit in kBufferBytes.
template <class Tile, int kBufferBytes>
struct GemmControl {
  static constexpr int kMaxStages = 12;
  using MainPipeline = Pipeline<std::min(kMaxStages, kBufferBytes / Tile::kStageBytes), Tile::kStageBytes>;

  SplitKReduction<Tile> split_k;
  MainPipeline pipeline;
  ptx::Mbarrier turns[2];  // ping-pong order: a team's completes when the other has issued its tile's last wgmma

  __device__ __forceinline__ void init() {
    pipeline.init(4 * Tile::kTeamSize * Tile::kMulticast);
    split_k.init();
    if constexpr (Tile::kTeams > 1) {
      turns[0].init(4 * Tile::kTeamSize);
      turns[1].init(4 * Tile::kTeamSize);
    }
  }
};

// The GEMM as an Op: a kernel argument, with the tile loops of the producer and of the consumers.
template <class TileShape, class Epilogue>
struct Gemm : WarpSpecialised {
  using Tile = TileShape;
  template <int kBufferBytes>
  using Control = GemmControl<Tile, kBufferBytes>;

  using Thread = typename Epilogue::template Thread<Tile>;

  GemmOperands<Tile> operands;
  GemmProblem problem = {nullptr, 0, {}, {}, 0};
  TileOrder<Tile> order;
  Epilogue epilogue;
  PipelinedResidual<Tile, typename Thread::PipelinedElement> residual;

  cudaError_t describe(const GemmProblem& given, const Epilogue& given_epilogue) {
    problem = given;
    order = TileOrder<Tile>(given);
    epilogue = given_epilogue;
    if (order.k_blocks < Tile::kSplitK) return cudaErrorInvalidValue;
    GPT2_TRY(residual.describe(problem, epilogue));
    return operands.describe(problem);
  }

  int ctas() const { return order.tiles() * Tile::kCluster; }  // with one tile each

  __device__ __forceinline__ void run() const { run_op(*this); }

  __device__ __forceinline__ void prefetch_maps() const {
    operands.prefetch();
    problem.layer.prefetch_vectors();
    residual.prefetch();
  }

  // Returns when the consumers have released every stage.
  template <class Control, class Dependency>
  __device__ __forceinline__ void produce(Control& control, const Dependency& dependency) const {
    const WorkerId worker = dependency.template worker_id<Tile::kCluster>();
    typename Control::MainPipeline::State state;
    static_assert(Control::MainPipeline::kStages > decltype(residual)::kStages,
                  "The tile is too large for its residual.");
    const bool expects_l2 = Dependency::kPrefetchesNextLayer && problem.layer.suits_prefetch(problem.rows);
    int early = early_k_blocks<Tile, typename Control::MainPipeline, Dependency>(expects_l2);
#pragma unroll 1
    for (int tile = worker.index; tile < order.tiles(); tile += worker.count) {
      const TileWork work = order.work(tile, worker.rank, problem.reversed);
      load_tile<Tile>(control.pipeline, state, operands, problem, work, worker.rank % Tile::kMulticast, early,
                      [&] { dependency.wait_for_rows(work.row, work.row + Tile::kRows); });
      residual.load(control.pipeline, state, problem, work);
      early = 0;
    }
    dependency.on_loads_issued();
    if constexpr (Dependency::kPrefetchesNextLayer) problem.next.prefetch_weights(problem.rows);
    control.pipeline.producer_tail(state);
  }

  template <class Control, class Dependency>
  __device__ __forceinline__ void consume(Control& control, const Dependency& dependency, int consumer) const {
    if (consumer >= Tile::kTeamSize * Tile::kTeams) return;
    const WorkerId worker = dependency.template worker_id<Tile::kCluster>();
    const int team = Tile::kTeams > 1 ? consumer : 0;
    const int team_rank = Tile::kTeamSize > 1 ? consumer : 0;
    typename Control::MainPipeline::State state;
    const int stages_per_tile = order.k_blocks + residual.kStages;
    state.advance(team * stages_per_tile);
    uint32_t round = 0;
#pragma unroll 1
    for (int tile = worker.index + team * worker.count; tile < order.tiles(); tile += Tile::kTeams * worker.count) {
      auto timer = dependency.timer();
      const TileWork work = order.work(tile, worker.rank, problem.reversed);
      const int first_row = work.row + team_rank * Tile::kMmasM * kWgmmaM;
      const int end_row = first_row + Tile::kMmasM * kWgmmaM;
      const Fragment<Tile> fragment(first_row, work.column, worker.rank, problem.rows, problem.layer.out);
      Thread thread(epilogue, problem.layer, fragment);
      Accumulator<Tile> acc;
      acc.for_each_vec([&](int row, int group, float (&values)[8]) { thread.init(row, group, values); });
      // Ping-pong: wait for this team's turn at the tensor cores. Team 0 has the first.
      if constexpr (Tile::kTeams > 1) {
        acc.fence_operands();
        control.turns[team].wait((round ^ team ^ 1) & 1);
      }
      control.pipeline.consumer_wait(state);
      ptx::pdl_wait();  // returns at once, as the producer has waited, but PDL needs it in every thread
      timer.start();
      thread.fetch();
      const auto pass_turn = [&] {
        residual.wait(control.pipeline, state);
        if (Tile::kTeams > 1 && threadIdx.x % kWarp == 0) control.turns[team ^ 1].arrive();
      };
      mainloop(acc, control.pipeline, state, work.k_blocks, team_rank, thread, pass_turn);
      thread.after_products(acc);
      residual.add_to(acc, control.pipeline, state, team_rank);
      control.split_k.reduce(acc, fragment, round, tile + worker.count < order.tiles());
      thread.after_mainloop();
      acc.for_each_vec([&](int row, int group, float (&values)[8]) { thread.finish(row, group, values); });
      thread.after_tile(acc);
      dependency.signal_rows(first_row, end_row);
      timer.stop(first_row, work.column);
      if constexpr (Tile::kTeams > 1) state.advance(stages_per_tile);  // past the other team's tile
      ++round;
    }
  }
};

}  // namespace gpt2::sm90
