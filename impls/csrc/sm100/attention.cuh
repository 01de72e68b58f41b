// Blackwell flash attention, with the scores S, the probabilities P and the output O in tensor memory.
//
//   MMA warp    S0 = Q K0   S1 = Q K1   O = P0 V0   S0 = Q K2   O += P1 V1   ...
//   consumers               P0 = softmax(S0)        P1 = softmax(S1)         ...
//
// A CTA takes 128 queries at a time. At head size 64 a block's exponentials take twice as long as its products, so
// S and P have two buffers each and Q K runs a block ahead, across tiles too. The consumers then wait only for a tile's
// last P V. Their softmax is Hopper's, which rescales so seldom that O needs no warps of its own.
#pragma once

#include "../common/attention/output.cuh"
#include "../common/attention/problem.cuh"
#include "kernel.cuh"

namespace gpt2::sm100 {

constexpr int kQueryBytes = kTmemLanes * kHeadDim * sizeof(Operand);

// One of the two buffers of S and of P, and where everything lies in tensor memory.
struct ScoreBuffer : PipelineState<2> {
  static constexpr uint32_t kOutput = 3 * kKeyBlock;
  static_assert(kOutput + kHeadDim <= kTmemColumns);

  __device__ __forceinline__ uint32_t scores() const { return stage * kKeyBlock; }
  __device__ __forceinline__ uint32_t probabilities() const { return 2 * kKeyBlock + stage * (kKeyBlock / 2); }
};

// Two barriers guard a buffer. `scored` also says that its P is free, since the commit follows the P V that read it.
// `exponentiated` also says that its S is free, and O too after a tile's end. A stage's `empty` barrier tells the
// consumers that its P V is done.
template <int kBufferBytes>
struct AttentionControl {
  using QueryPipeline = Pipeline<kQueryStages, kQueryBytes>;
  static constexpr int kStages = std::min(6, (kBufferBytes - QueryPipeline::kEnd) / (2 * kKeyBytes));
  using MainPipeline = Pipeline<kStages, 2 * kKeyBytes, QueryPipeline::kEnd>;

  QueryPipeline queries;
  MainPipeline pipeline;
  ptx::Mbarrier scored[2], exponentiated[2];
  TensorCore<1> core;

  __device__ __forceinline__ void init() {
    queries.init(1);  // a commit frees a stage
    pipeline.init(1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scored[i].init(1);
      exponentiated[i].init(kConsumerWarps);
    }
  }
};

// A tile without a valid key takes no stage of either pipeline.
template <class Keys>
struct Attention : AttentionProblem<1, Keys> {
  struct Tile {
    static constexpr int kCluster = 1, kMmaCtas = 1;
  };
  template <int kBufferBytes>
  using Control = AttentionControl<kBufferBytes>;
  using Problem = AttentionProblem<1, Keys>;
  using Problem::for_each_tile, Problem::keys, Problem::params;

  __device__ __forceinline__ void run() const { run_op(*this); }

  template <class Control, class Dependency>
  __device__ __forceinline__ void produce(Control& control, const Dependency& dependency, WorkerId worker) const {
    typename Control::MainPipeline::State kv_state;
    typename Control::QueryPipeline::State q_state;
    dependency.wait_for_rows(0, params.batch * params.seq);
    for_each_tile(worker, [&](QueryTile tile, int) {
      const auto blocks = keys.blocks(params, tile);
      if (blocks.last < 0) return;
      ptx::Mbarrier& full = control.queries.producer_acquire(q_state, kQueryBytes);
      load_head(control.queries.address(q_state), full, params.q, tile.batch, tile.head, tile.row);
      q_state.advance();
      load_keys<1>(control.pipeline, kv_state, keys, blocks, tile, 0);
    });
    control.pipeline.producer_tail(kv_state);
    control.queries.producer_tail(q_state);
  }

  template <class Control>
  __device__ __forceinline__ void multiply(Control& control, WorkerId worker) const {
    constexpr uint32_t kQk = instruction_descriptor(kTmemLanes, kKeyBlock);
    constexpr uint32_t kPv = instruction_descriptor(kTmemLanes, kSliceDim, Major::kMn);
    auto& core = control.core;
    typename Control::QueryPipeline::State q_state;
    typename Control::MainPipeline::State k_state, v_state;
    ScoreBuffer s_buffer, p_buffer;
    bool is_behind = false;    // a block's Q K has been issued, and its P V has not
    bool starts_tile = false;  // and that block is its tile's first
    const auto issue_pv = [&] {
      const uint32_t values = control.pipeline.address(v_state) + kKeyBytes;
      core.acquire(control.exponentiated[p_buffer.stage], p_buffer.phase);
#pragma unroll
      for (int step = 0; step < kKeyBlock / kMmaK; ++step) {
#pragma unroll
        for (int slice = 0; slice < kHeadSlices; ++slice) {
          core.mma(ScoreBuffer::kOutput + slice * kSliceDim, p_buffer.probabilities() + step * kTmemStep,
                   SmemDescriptor(values, slice * kSliceBytes + step * kMnMajorStep), kPv, step || !starts_tile);
        }
      }
      core.commit(control.pipeline.empty[v_state.stage]);
      v_state.advance();
      p_buffer.advance();
    };
    for_each_tile(worker, [&](QueryTile tile, int) {
      const int last = keys.blocks(params, tile).last;
      if (last < 0) return;
      core.acquire(control.queries.full[q_state.stage], q_state.phase);
#pragma unroll 1
      for (int block = last; block >= 0; --block) {
        core.acquire(control.pipeline.full[k_state.stage], k_state.phase);
#pragma unroll
        for (int feature = 0; feature < kHeadDim; feature += kMmaK) {
          const int k = feature_offset(feature);
          core.mma(s_buffer.scores(), SmemDescriptor(control.queries.address(q_state), k),
                   SmemDescriptor(control.pipeline.address(k_state), k), kQk, k);
        }
        core.commit(control.scored[s_buffer.stage]);
        if (block == 0) core.commit(control.queries.empty[q_state.stage]);
        k_state.advance();
        s_buffer.advance();
        if (is_behind) issue_pv();
        is_behind = true;
        starts_tile = block == last;
      }
      q_state.advance();
    });
    if (is_behind) issue_pv();
  }

  template <class Control>
  __device__ __forceinline__ void consume(Control& control, WorkerId worker, int warp, int consumer) const {
    auto& core = control.core;
    const uint32_t origin = ConsumerLayout::origin(warp, consumer);
    typename Control::MainPipeline::State state, previous;
    ScoreBuffer buffer;
    float scores[kKeyBlock / 2];
    uint32_t p[kKeyBlock / 4];
    const auto take_scores = [&] {
      if constexpr (Keys::Blocks::kMayBeEmpty) control.pipeline.consumer_wait(state);  // a mask may write to its values
      core.acquire(control.scored[buffer.stage], buffer.phase);
      core.load(scores, origin + buffer.scores());
    };
    const auto give_probabilities = [&] {
      core.store_operand(origin + buffer.probabilities(), p);
      core.wait_for_stores();
      release(core, control.exponentiated[buffer.stage]);
      buffer.advance();
      previous = state;
      state.advance();
    };
    const auto take_output = [&](float (&acc)[kHeadDim / 2]) {
      core.acquire(control.pipeline.empty[previous.stage], previous.phase);
      core.load(acc, origin + ScoreBuffer::kOutput);
    };

    ptx::pdl_wait();
    for_each_tile(worker, [&](QueryTile tile, int) {
      tile.row += consumer * ConsumerLayout::kConsumerStride;
      const auto blocks = keys.blocks(params, tile);
      LazySoftmax softmax;
      float acc[kHeadDim / 2] = {};
      if (blocks.last >= 0) {
        take_scores();
        blocks.template mask_first<ConsumerLayout>(scores, params, tile, blocks.last,
                                                   control.pipeline.address(state) + kKeyBytes);
        softmax.start(scores, params.scale);
        if constexpr (Keys::Blocks::kMayBeEmpty) softmax.allow_empty();
        softmax.exponentiate(scores, params.scale, p);
        softmax.add_block_sum();
        give_probabilities();
#pragma unroll 1
        for (int block = blocks.last - 1; block >= 0; --block) {
          take_scores();
          blocks.template mask_later<ConsumerLayout>(scores, block, control.pipeline.address(state) + kKeyBytes);
          softmax.exponentiate(scores, params.scale, p);
          if (__builtin_expect(softmax.overflowed(), 0)) {
            take_output(acc);
            softmax.rescale(scores, params.scale, acc);
            core.store(origin + ScoreBuffer::kOutput, acc);
            softmax.exponentiate(scores, params.scale, p);
          }
          softmax.add_block_sum();
          give_probabilities();
        }
        take_output(acc);
      }
      store_output<ConsumerLayout>(acc, softmax.row_sum, params, tile, blocks);
    });
  }
};

template <class Kernel, class Keys>
cudaError_t launch_attention(const typename Keys::Args& args) {
  return launch_attention_op<Kernel, Attention<Keys>>(args);
}

}  // namespace gpt2::sm100
