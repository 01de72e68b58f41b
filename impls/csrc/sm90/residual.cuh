// A large tile's residual, which TMA loads into the pipeline stages that follow the tile's last K block.
//
// The pipeline's buffers leave L1 little room for loads in flight, and a large tile leaves no registers for them. TMA
// needs neither, and the residual has arrived by the time that the last wgmma has finished.
#pragma once

#include "gemm_mainloop.cuh"

namespace gpt2::sm90 {

// `Element` is the residual's type, or void if it does not come this way.
template <class Tile, class Element>
struct PipelinedResidual {
  static constexpr int kWords = sizeof(Element) / sizeof(Operand);  // the tensor maps count 16-bit words
  static constexpr int kBoxColumns = kBoxWidth / kWords;
  static constexpr int kBoxes = ceil_div(Tile::kColumns, kBoxColumns);
  static constexpr int kBoxesInStage = Tile::kStageBytes / Tile::kInputBytes;
  static constexpr int kStages = ceil_div(kBoxes, kBoxesInStage);
  static_assert(Tile::kSplitK == 1);
  TmaMatrix<Tile::kRows> matrix;

  template <class Epilogue>
  cudaError_t describe(const GemmProblem& problem, const Epilogue& epilogue) {
    const auto* words = reinterpret_cast<const Operand*>(epilogue.residual);
    return matrix.describe(words, problem.rows, problem.layer.out * kWords);
  }

  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_tensor_map(matrix.whole);
    ptx::prefetch_tensor_map(matrix.last);
  }

  template <class Pipeline>
  __device__ __forceinline__ void load(Pipeline& pipeline, typename Pipeline::State& state, const GemmProblem& problem,
                                       TileWork work) const {
    const int rows = max(problem.rows - work.row, 0);
    const int boxes = min(kBoxes, ceil_div(problem.layer.out - work.column, kBoxColumns));
#pragma unroll 1
    for (int first = 0; first < kBoxes; first += kBoxesInStage) {
      const int count = max(min(boxes - first, kBoxesInStage), 0);
      ptx::Mbarrier& full = pipeline.producer_acquire(state, count * min(rows, Tile::kRows) * kBoxRowBytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int column = work.column * kWords + (first + i) * kBoxWidth;
        matrix.load(pipeline.address(state) + i * Tile::kInputBytes, full, column, work.row, rows);
      }
      state.advance();
    }
  }

  // A ping-pong team calls this before it passes the turn. The other team will wait for these stages' next phase, and
  // an mbarrier's parity tells that from the previous phase only once the current one has completed.
  template <class Pipeline>
  __device__ __forceinline__ void wait(Pipeline& pipeline, typename Pipeline::State state) const {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      pipeline.consumer_wait(state);
      state.advance();
    }
  }

  // Call after `wait`. `team_rank` is the warpgroup's index in its team.
  template <class Pipeline>
  __device__ __forceinline__ void add_to(Accumulator<Tile>& acc, Pipeline& pipeline, typename Pipeline::State& state,
                                         int team_rank) const {
    constexpr int kGroupsInBox = kBoxColumns / kGroupColumns;
    constexpr int kGroupsInStage = kGroupsInBox * kBoxesInStage;
    const int lane = threadIdx.x % kWarp;
    const int warp = threadIdx.x % kWarpgroup / kWarp;
    const int first_row = team_rank * Tile::kMmasM * kWgmmaM + 16 * warp + lane / 4;
    const uint32_t own = first_row * kBoxRowBytes + (lane % 4 * kWords ^ lane / 4) * 16;  // under the swizzle
    acc.for_each_vec([&](int row, int group, float (&values)[8]) {
      const uint32_t rows = pipeline.address(state) + group % kGroupsInStage / kGroupsInBox * Tile::kInputBytes +
                            (row / 2 * kWgmmaM + row % 2 * 8) * kBoxRowBytes;
      Vec8<Operand> chunks[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        chunks[i] = ptx::load_shared(rows + (own ^ (group % kGroupsInBox * 64 + i * 16)));
      }
      float residual[8];
      reinterpret_cast<const Vec8<Element>&>(chunks).unpack(residual);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += residual[i];
      if (row == Tile::kThreadRows - 1 && (group == Tile::kGroups - 1 || (group + 1) % kGroupsInStage == 0)) {
        ptx::fence_proxy_async_shared();  // orders the loads above before TMA's next write here
        __syncwarp();
        pipeline.template consumer_release<Tile::kMulticast>(state);
        state.advance();
      }
    });
  }
};

template <class Tile>
struct PipelinedResidual<Tile, void> {
  static constexpr int kStages = 0;

  template <class Epilogue>
  cudaError_t describe(const GemmProblem&, const Epilogue&) {
    return cudaSuccess;
  }

  __device__ __forceinline__ void prefetch() const {}
  template <class... Unused>
  __device__ __forceinline__ void load(Unused&&...) const {}
  template <class... Unused>
  __device__ __forceinline__ void wait(Unused&&...) const {}
  template <class... Unused>
  __device__ __forceinline__ void add_to(Unused&&...) const {}
};

}  // namespace gpt2::sm90
