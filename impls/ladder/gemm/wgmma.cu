// wgmma and TMA, on Hopper: one thread asks for whole tiles, and the tensor cores read them from shared memory. No
// operand passes through a register, and no thread computes an address for one.
//
// A CTA of two warpgroups owns 128 × 128 outputs, 64 rows each, and takes K in blocks of 64 through a pipeline of three
// stages. Everyone waits on a stage's mbarrier for its bytes, multiplies, and meets at __syncthreads. Then thread 0 has
// the stage refilled. Only a second CTA on the SM keeps the tensor cores busy meanwhile, and during the epilogue. K and
// N must be multiples of 64.
#include <gpt2block.h>

static_assert(sizeof(Storage) == 2, "This kernel runs in dtype=bf16 or dtype=fp16.");

#include "../../csrc/common/shared_memory.cuh"
#include "../../csrc/sm90/wgmma.cuh"
#include "stages.cuh"

namespace gpt2::ladder {

using namespace sm90;

constexpr int kRows = 128;
constexpr int kColumns = 128;
constexpr int kBlockK = kBoxWidth;
constexpr int kStages = 3;
constexpr int kCtaThreads = kRows / kWgmmaM * kWarpgroup;

// A stage is a TMA box of x, and then the weights as two boxes side by side. A box is 64 elements wide.
constexpr int kInputBytes = kRows * kBoxRowBytes;
constexpr int kWeightBoxBytes = kBlockK * kBoxRowBytes;
constexpr int kWeightBoxes = kColumns / kBoxWidth;
constexpr int kStageBytes = kInputBytes + kWeightBoxes * kWeightBoxBytes;
using Shared = SharedMemory<kStages * kStageBytes, ptx::Mbarrier[kStages]>;

// d += a · b, 64 × 128 × 16. The weights stay (in, out), so K runs down the rows of `b`: that is the last flag. Bits 16
// to 29 of its descriptor give the distance to the box with the next 64 columns.
__device__ __forceinline__ void wgmma_transposed_b(float (&d)[kColumns / 2], SmemDescriptor a, SmemDescriptor b) {
  b.bits |= kWeightBoxBytes / 16 << 16;
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16." GPT2_TYPES " {" GPT2_NAMES_128 "}, %0, %1, 1, 1, 1, 0, 1;"
               : "+l"(a.bits), "+l"(b.bits), GPT2_BIND_128);
}

struct Maps {
  CUtensorMap x, weight;
};

__global__ void __launch_bounds__(kCtaThreads, 2) wgmma_gemm(const __grid_constant__ Maps maps, const GemmArgs gemm) {
  ptx::Mbarrier* full = Shared::control();
  const Corner tile = gemm.corner(kRows, kColumns);
  const int steps = gemm.k_size / kBlockK;
  const int warp = ptx::warp_index();
  const int lane = threadIdx.x % kWarp;
  const auto stage_of = [](int step) { return ptx::shared_address(dynamic_shared) + step % kStages * kStageBytes; };
  const auto request = [&](int step) {  // what lies past an edge arrives as zeros
    if (threadIdx.x == 0 && step < steps) {
      ptx::Mbarrier& barrier = full[step % kStages];
      barrier.arrive_expect_tx(kStageBytes);
      ptx::tma_load(stage_of(step), barrier, maps.x, step * kBlockK, tile.top);
      for (int box = 0; box < kWeightBoxes; ++box) {
        ptx::tma_load(stage_of(step) + kInputBytes + box * kWeightBoxBytes, barrier, maps.weight,
                      tile.left + box * kBoxWidth, step * kBlockK);
      }
    }
    __syncwarp();
  };

  if (threadIdx.x < kStages) full[threadIdx.x].init(1);
  ptx::sync_mbarrier_init<1>();
  for (int step = 0; step < kStages; ++step) request(step);

  // A warp has 16 rows, and a lane has pairs of neighbours in two of them.
  const auto row_of = [&](int i) { return tile.top + 16 * warp + lane / 4 + i / 2 % 2 * 8; };
  const auto column_of = [&](int i) { return tile.left + i / 4 * 8 + lane % 4 * 2; };

  // The accumulators start from the bias and the residual. Between the stores, these loads would take longer than the
  // main loop.
  float acc[kColumns / 2];
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 2) {
    const int column = min(column_of(i), gemm.columns - 2);
    const int64_t offset = min(row_of(i), gemm.rows - 1) * gemm.columns + column;
    const auto biases = Vec<2>::load(gemm.bias + column);
    const auto residuals = gemm.residual ? Vec<2>::load(gemm.residual + offset) : Vec<2>{};
    for (int j = 0; j < 2; ++j) acc[i + j] = float(biases.at[j]) + float(residuals.at[j]);
  }
  ptx::fence_operand(acc);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t x = stage_of(step) + warp / 4 * kWgmmaM * kBoxRowBytes;
    const uint32_t weight = stage_of(step) + kInputBytes;
    full[step % kStages].wait(step / kStages % 2);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBlockK / kWgmmaK; ++k) {
      wgmma_transposed_b(acc, SmemDescriptor(x, k * kKMajorStep), SmemDescriptor(weight, k * kMnMajorStep));
    }
    wgmma_commit();
    wgmma_wait<0>();
    ptx::fence_operand(acc);
    __syncthreads();
    request(step + kStages);
  }

#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 2) {
    const Vec<2> pair = {gemm.activate(acc[i]), gemm.activate(acc[i + 1])};
    if (row_of(i) < gemm.rows && column_of(i) < gemm.columns) {
      pair.store(gemm.out + row_of(i) * gemm.columns + column_of(i));
    }
  }
}

}  // namespace gpt2::ladder

cudaError_t launch_gemm(const GemmArgs& gemm, cudaStream_t stream) {
  using namespace gpt2;
  using namespace gpt2::ladder;
  if (gemm.k_size % kBoxWidth || gemm.columns % kBoxWidth) return cudaErrorInvalidValue;
  Maps maps;
  GPT2_TRY(matrix_map(maps.x, gemm.x, gemm.rows, gemm.k_size, kRows));
  GPT2_TRY(matrix_map(maps.weight, gemm.weight, gemm.k_size, gemm.columns, kBlockK));
  Launch how = {gemm.tiles(kRows, kColumns), kCtaThreads, stream};
  how.dependent = false;
  return launch<wgmma_gemm, Shared::kBytes>(how, maps, gemm);
}
