// wgmma and TMA, on Hopper: one thread asks for whole tiles, and the tensor cores read them from shared memory. No
// operand passes through a register, and no thread computes an address for one.
//
// A CTA of two warpgroups owns 128 × 128 outputs, 64 rows each, and walks the depth 64 at a time through three stages.
// Everyone waits on a stage's barrier for its bytes, multiplies, and meets at __syncthreads. Then thread 0 has the
// stage refilled. Only a second CTA on the SM keeps the tensor cores busy meanwhile, and during the epilogue.
// The depth and the columns must be multiples of 64.
#include "../../csrc/common/shared_memory.cuh"
#include "../../csrc/sm90/wgmma.cuh"
#include "stages.cuh"

static_assert(sizeof(Storage) == 2, "This kernel runs in dtype=bf16 or dtype=fp16.");

namespace gpt2::ladder {

using namespace sm90;

constexpr int kRows = 128, kColumns = 128, kDepth = kSlabWidth, kStages = 3;
constexpr int kCtaThreads = kRows / kMmaRows * kWarpgroup;

// A stage is a slab of x, and then the weights as two slabs side by side.
constexpr int kInputBytes = kRows * kSlabRowBytes, kWeightSlabBytes = kDepth * kSlabRowBytes;
constexpr int kWeightSlabs = kColumns / kSlabWidth, kStageBytes = kInputBytes + kWeightSlabs * kWeightSlabBytes;
using Shared = SharedMemory<kStages * kStageBytes, ptx::Barrier[kStages]>;

// d += a · b, 64 × 128 × 16. The weights stay (in, out), so the sum runs down the rows of `b`: that is the last flag.
// Bits 16 to 29 of its descriptor give the distance to the slab with the next 64 columns.
__device__ __forceinline__ void multiply_add(float (&d)[kColumns / 2], Descriptor a, Descriptor b) {
  b.bits |= kWeightSlabBytes / 16 << 16;
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16." GPT2_TYPES " {" GPT2_NAMES_128 "}, %0, %1, 1, 1, 1, 0, 1;"
               : "+l"(a.bits), "+l"(b.bits), GPT2_BIND_128);
}

struct Maps {
  CUtensorMap x, weight;
};

__global__ void __launch_bounds__(kCtaThreads, 2) wgmma_gemm(const __grid_constant__ Maps maps, const Product p) {
  ptx::Barrier* landed = Shared::control();
  const Corner tile = p.corner(kRows, kColumns);
  const int steps = p.depth / kDepth, warp = ptx::warp_index(), lane = threadIdx.x % kWarp;
  const auto stage_of = [](int step) { return ptx::shared_address(dynamic_shared) + step % kStages * kStageBytes; };
  const auto request = [&](int step) {  // what lies past an edge arrives as zeros
    if (threadIdx.x == 0 && step < steps) {
      ptx::Barrier& barrier = landed[step % kStages];
      barrier.arrive_expecting(kStageBytes);
      ptx::load_box(stage_of(step), barrier, maps.x, step * kDepth, tile.top);
      for (int slab = 0; slab < kWeightSlabs; ++slab) {
        ptx::load_box(stage_of(step) + kInputBytes + slab * kWeightSlabBytes, barrier, maps.weight,
                      tile.left + slab * kSlabWidth, step * kDepth);
      }
    }
    __syncwarp();
  };

  if (threadIdx.x < kStages) landed[threadIdx.x].init(1);
  ptx::publish_barriers<1>();
  for (int step = 0; step < kStages; ++step) request(step);

  // A warp has 16 rows, and a lane has pairs of neighbours in two of them.
  const auto row_of = [&](int i) { return tile.top + 16 * warp + lane / 4 + i / 2 % 2 * 8; };
  const auto column_of = [&](int i) { return tile.left + i / 4 * 8 + lane % 4 * 2; };

  // The sums start from the bias and the residual. Between the stores, these loads would take longer than the products.
  float sums[kColumns / 2];
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 2) {
    const int column = min(column_of(i), p.columns - 2);
    const int64_t offset = min(row_of(i), p.rows - 1) * p.columns + column;
    const auto shift = Run<2>::load(p.bias + column),
               skipped = p.residual ? Run<2>::load(p.residual + offset) : Run<2>{};
    for (int j = 0; j < 2; ++j) sums[i + j] = float(shift.at[j]) + float(skipped.at[j]);
  }
  ptx::fence_operand(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t x = stage_of(step) + warp / 4 * kMmaRows * kSlabRowBytes, weight = stage_of(step) + kInputBytes;
    landed[step % kStages].wait(step / kStages % 2);
    mma_begin();
#pragma unroll
    for (int k = 0; k < kDepth / kMmaDepth; ++k) {
      multiply_add(sums, Descriptor(x, k * kStepAlongRow), Descriptor(weight, k * kStepDownRows));
    }
    mma_commit();
    mma_wait<0>();
    ptx::fence_operand(sums);
    __syncthreads();
    request(step + kStages);
  }

#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 2) {
    const Run<2> pair = {p.activate(sums[i]), p.activate(sums[i + 1])};
    if (row_of(i) < p.rows && column_of(i) < p.columns) pair.store(p.out + row_of(i) * p.columns + column_of(i));
  }
}

}  // namespace gpt2::ladder

cudaError_t multiply(const Product& p, cudaStream_t stream) {
  using namespace gpt2;
  using namespace gpt2::ladder;
  if (p.depth % kSlabWidth || p.columns % kSlabWidth) return cudaErrorInvalidValue;
  Maps maps;
  GPT2_TRY(matrix_map(maps.x, p.x, p.rows, p.depth, kRows));
  GPT2_TRY(matrix_map(maps.weight, p.weight, p.depth, p.columns, kDepth));
  Launch how = {p.tiles(kRows, kColumns), kCtaThreads, stream};
  how.dependent = false;
  return launch<wgmma_gemm, Shared::kBytes>(how, maps, p);
}
