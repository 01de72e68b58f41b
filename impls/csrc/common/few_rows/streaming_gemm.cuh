// The GEMM for few rows and large weights, as in the decode of a large model, where the time is the weights' way from
// memory. Its aim is that they never stop streaming, across kernel boundaries too.
//
// An SM has one CTA, with an equal share of the strips. Its producer warp loads only weights, so it never waits for the
// previous kernel, and it ends by prefetching the next layer's first weights to L2. The consumer warps split K, and
// read the rows straight from L2, a slice ahead. The weights' format is a part that plugs in (streaming_weights.cuh).
#pragma once

#include "../cta.cuh"
#include "../pipeline.cuh"
#include "streaming_weights.cuh"

namespace gpt2 {

inline int strips_per_cta(const GemmProblem& problem, int tile_rows) {
  return ceil_div(problem.layer.out / kStripColumns, std::max(problem.sms / ceil_div(problem.rows, tile_rows), 1));
}

template <class Tile, template <class, bool> class Format, class Epilogue>
struct StreamingGemm {
  using Pair = typename Epilogue::Pair;
  using Weights = Format<Tile, Pair::kNeedsMoments>;
  using Inputs = typename Weights::Inputs;
  using Accumulator = typename Tile::Accumulator;
  using Sums = WarpSums<Tile>;
  // With this many accumulators, the producer has a whole warpgroup, which gives the consumers its registers.
  static constexpr bool kIsLarge = Tile::kMmasN * Tile::kStrips > 8;
  static constexpr int kConsumerThreads = Tile::kWarps * kWarp, kCtasPerSm = 1;
  static constexpr int kCtaThreads = kConsumerThreads + (kIsLarge ? kWarpgroup : kWarp);
  // Over half an SM's, since two of these CTAs on one SM would leave another idle. Decode attention may fit beside one.
  // Four-bit weights need less, and leave the rest to L1, through which the rows' loads pass.
  static constexpr int kSharedBytes = (GPT2_INT4_WEIGHTS ? (kIsLarge ? 163 : 120) : (kIsLarge ? 226 : 188)) * 1024;
  using MainPipeline = Pipeline<(kSharedBytes - Sums::kBytes) / Weights::kBytes, Weights::kBytes>;
  using State = typename MainPipeline::State;

  struct Control {
    MainPipeline pipeline;
    float2 sums[Sums::kBytes / sizeof(float2)];
  };
  using Shared = SharedMemory<MainPipeline::kEnd, Control>;

  Weights weights;
  GemmProblem problem;
  Epilogue epilogue;
  int share;  // strips of a CTA

  dim3 grid() const {
    return dim3(ceil_div(problem.rows, Tile::kRows), ceil_div(problem.layer.out / kStripColumns, share));
  }

  __device__ __forceinline__ void run() const {
    Control& control = Shared::control();
    const int warp = ptx::warp_index();
    ptx::pdl_launch_dependents();
    if (warp == 0 && ptx::elect_one()) control.pipeline.init(Tile::kWarps);
    if (warp == 1 && ptx::elect_one()) problem.layer.prefetch_vectors();
    ptx::sync_mbarrier_init<1>();
    if (warp < Tile::kWarps) {
      if constexpr (kIsLarge) ptx::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(control, own_strips(), warp);
    } else {
      if constexpr (kIsLarge) ptx::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp == Tile::kWarps && ptx::elect_one()) produce(control.pipeline, own_strips());
    }
  }

 private:
  struct Strips {
    int first, end;
  };

  __device__ __forceinline__ Strips own_strips() const {
    const int first = blockIdx.y * share;
    return {first, min(first + share, problem.layer.out / kStripColumns)};
  }

  // Only a few loads are in flight, however many stages are empty. A deeper queue would hold up the rows.
  __device__ __forceinline__ void produce(MainPipeline& pipeline, Strips own) const {
    const PackedLinear& layer = problem.layer;
    const auto eviction = gridDim.x == 1 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
    State state, oldest;
    int room = Weights::kInFlight;
    static_assert(Weights::kInFlight < MainPipeline::kStages);
#pragma unroll 1
    for (int first = own.first; first < own.end; first += Tile::kStrips) {
#pragma unroll 1
      for (int k = 0; k < layer.in; k += Tile::kStageK) {
#pragma unroll 1
        for (int strip = first; strip < min(first + Tile::kStrips, own.end); ++strip, state.advance()) {
          if (--room < 0) {
            pipeline.consumer_wait(oldest);
            oldest.advance();
          }
          ptx::Mbarrier& full = pipeline.producer_acquire(state, weights.bytes(layer, k));
          weights.load(pipeline.address(state), full, layer, strip, k, eviction);
        }
      }
    }
    // Much of the next layer would hold up the last loads, or an earlier kernel's. The rest waits until the last stage
    // has been read, after which the memory would idle until the next kernel starts.
    constexpr int kEarlyBytes = 16 * 1024, kLateBytes = 32 * 1024;
    prefetch_next_strips(0, kEarlyBytes);
    pipeline.producer_wait_for_last(state);
    prefetch_next_strips(kEarlyBytes, kLateBytes);
  }

  // Of this CTA's share of the next layer.
  __device__ __forceinline__ void prefetch_next_strips(int offset, int most_bytes) const {
    const PackedLinear& next = problem.next;
    const unsigned strips = next.out / kStripColumns;
    const unsigned first = strips * blockIdx.y / gridDim.y, end = strips * (blockIdx.y + 1) / gridDim.y;
    const int bytes = min(int((end - first) * next.strip_bytes()) - offset, most_bytes);
    if (next.data && bytes > 0 && blockIdx.x == 0) ptx::prefetch_to_l2(next.strip(first) + offset, bytes);
  }

  // One of a tile's pairs of outputs.
  struct Output {
    Pair pair;
    unsigned row, column;  // within the tile
    bool exists;
  };

  // A row has 2^shift indices.
  __device__ __forceinline__ Output output(Strips tile, int shift, unsigned index) const {
    const unsigned row = index >> shift, column = 2 * (index - (row << shift));
    const unsigned token = blockIdx.x * Tile::kRows + row, packed = tile.first * kStripColumns + column;
    const bool exists = row < Tile::kRows && token < problem.rows && packed < tile.end * kStripColumns;
    return {Pair(epilogue, problem.layer, exists ? token : 0, exists ? Weights::output_of(packed) : 0), row, column,
            exists};
  }

  __device__ __forceinline__ void consume(Control& control, Strips own, int warp) const {
    const uint32_t sums = ptx::shared_address(control.sums);
    const int rows = min(problem.rows - blockIdx.x * Tile::kRows, Tile::kRows), first_k = warp * Tile::kSliceK;
    const auto finish = [&](const Output& each) {
      if (each.exists) Sums::finish(each.pair, sums + each.row * Sums::kRowBytes, each.column);
    };
    State state;
    Inputs next = {};
    if (first_k < problem.layer.in) next.load(problem.layer, first_k, threadIdx.x % kWarp);
#pragma unroll 1
    for (int first = own.first; first < own.end; first += Tile::kStrips) {
      const Strips tile = {first, min(first + Tile::kStrips, own.end)};
      const int shift = 32 - __clz((tile.end - first) * kStripColumns / 2 - 1);
      Output early = output(tile, shift, threadIdx.x);
      if (first == own.first) {
        ptx::pdl_wait();
        if (first_k < problem.layer.in) load_rows(next.x, first_k);
      }
      early.pair.fetch(early.exists);
      const uint32_t own_sums = sums + warp * Sums::kWarpBytes;
      Accumulator acc = {};
      mainloop(acc, control.pipeline, state, next, own, tile, warp, own_sums);
      if (first != own.first) ptx::named_sync(1, kConsumerThreads);  // the last tile's sums have been read
      store(acc, tile, own_sums);
      ptx::named_sync(1, kConsumerThreads);
      finish(early);
#pragma unroll 1
      for (int index = threadIdx.x + kConsumerThreads; index < rows << shift; index += kConsumerThreads) {
        Output later = output(tile, shift, index);
        later.pair.fetch(later.exists);
        finish(later);
      }
    }
  }

  // `next` has the warp's first slice, before and for any further tile after. The CTA's first tile leaves the moments
  // beside the warp's `sums`, where they stay.
  __device__ __forceinline__ void mainloop(Accumulator& acc, MainPipeline& pipeline, State& state, Inputs& next,
                                           Strips own, Strips tile, int warp, uint32_t sums) const {
    const PackedLinear& layer = problem.layer;
    const unsigned lane = threadIdx.x % kWarp;
    const int first_k = warp * Tile::kSliceK;
    const bool takes_moments = Pair::kNeedsMoments && tile.first == own.first;
    Moments moments[Tile::kMmasN] = {};
#pragma unroll 1
    for (int top = 0; top < layer.in; top += Tile::kStageK) {
      const int k = top + first_k;
      Inputs inputs = next;
      if constexpr (kIsLarge) Tile::exchange(inputs.x, lane);
      if (takes_moments && k < layer.in) add_moments(inputs.x, moments);
      inputs.prepare();
      const int next_k = top + Tile::kStageK < layer.in || tile.end == own.end ? k + Tile::kStageK : first_k;
      if (next_k < layer.in) {
        next.load(layer, next_k, lane);
        load_rows(next.x, next_k);
      }
#pragma unroll
      for (int strip = 0; strip < Tile::kStrips; ++strip) {
        if (tile.first + strip >= tile.end) break;
        pipeline.consumer_wait(state);
        // The branch also keeps the release behind the use of what was read. Within one basic block, it can overtake
        // the reads, and TMA then overwrites the stage first. A proxy fence would wait for the next slice's loads too.
        if (k < layer.in) Weights::multiply(acc[strip], inputs, pipeline.address(state), warp, lane);
        __syncwarp();
        pipeline.consumer_release(state);
        state.advance();
      }
    }
#pragma unroll
    for (int n = 0; n < Tile::kMmasN && takes_moments; ++n) {
      const Moments row = moments[n].template across_lanes<4>();
      const uint32_t to = sums + (8 * n + lane / 4) * Sums::kRowBytes + Sums::kMomentsOffset;
      if (lane % 4 == 0) ptx::store_shared(to, float2{row.sum, row.squares});
    }
  }

  __device__ __forceinline__ static void store(const Accumulator& acc, Strips tile, uint32_t sums) {
    const unsigned lane = threadIdx.x % kWarp;
    const uint32_t first = sums + lane % 4 * 2 * Sums::kRowBytes + Weights::pair_of(lane / 4) * sizeof(float2);
#pragma unroll
    for (int strip = 0; strip < Tile::kStrips; ++strip) {
      if (tile.first + strip >= tile.end) break;
#pragma unroll
      for (int i = 0; i < 2 * Tile::kMmasN; ++i) {
        const float* own = acc[strip][i / 2] + i % 2;
        const int offset = (i / 2 * 8 + i % 2) * Sums::kRowBytes + strip * kStripColumns * sizeof(float);
        ptx::store_shared(first + offset, float2{own[0], own[2]});
      }
    }
  }

  // Rows that do not exist repeat the last.
  __device__ __forceinline__ void load_rows(typename Tile::Slice& x, int k) const {
    const unsigned lane = threadIdx.x % kWarp;
    const auto row = [&](unsigned index) {
      return problem.x + int64_t(min(blockIdx.x * Tile::kRows + index, problem.rows - 1)) * problem.layer.in;
    };
#pragma unroll
    for (int n = 0; n < Tile::kMmasN; ++n) {
      if constexpr (kIsLarge) {
        const unsigned even = 8 * n + lane / 8 * 2;
        Tile::load_lines(x[n], {row(even), row(even + 1)}, problem.layer.in, k, lane);
      } else {
        Tile::load(x[n], row(8 * n + lane / 4), problem.layer.in, k, lane);
      }
    }
  }

  // Not on the tensor cores as in the skinny GEMM, for which ptxas needs more registers than there are.
  __device__ __forceinline__ static void add_moments(const typename Tile::Slice& x, Moments (&moments)[Tile::kMmasN]) {
#pragma unroll
    for (int i = 0; i < Tile::kChunks * Tile::kMmasN; ++i) {
      float values[8];
      x[i % Tile::kMmasN][i / Tile::kMmasN].unpack(values);
      moments[i % Tile::kMmasN].add(values);
    }
  }
};

template <class Kernel, class Tile, template <class, bool> class Format, class Epilogue>
cudaError_t launch_streaming_gemm(const GemmProblem& problem, const Epilogue& epilogue, cudaStream_t stream) {
  using Op = StreamingGemm<Tile, Format, Epilogue>;
  Op op = {{}, problem, epilogue, strips_per_cta(problem, Tile::kRows)};
  GPT2_TRY(op.weights.describe(problem.layer));
  Launch how = {op.grid(), Op::kCtaThreads, stream};
  how.shares_sm = !Op::kIsLarge;
  return launch<Kernel::template of<Op>, Op::Shared::kBytes>(how, op);
}

}  // namespace gpt2
