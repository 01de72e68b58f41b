// A second body for sm100/tcgen05.cuh, which runs on Hopper. Tensor memory lies in global memory, and the warp that
// issues a product also computes it. TMA, mbarriers and clusters are real.
//
// GPT2_TCGEN05_LATE picks one of the two extremes that the PTX ISA allows:
//   0  A product is done as it is issued, and no warp reads tensor memory until the issuing warp can go no further.
//      So whatever could be overwritten too early is.
//   1  A product waits until the issuing warp can go no further, and a store until `wait_for_stores`. So whatever could
//      be read or reused too early is.
#pragma once

#include "product.cuh"

namespace gpt2::sm100 {
namespace model {

constexpr bool kLate = GPT2_TCGEN05_LATE;
constexpr int kUnits = 132;                // an H100's SMs, so a launch that leaves one allocated soon finds none
constexpr uint32_t kPoison = 0xffff'ffff;  // NaN, as fp32 and as a pair of either 16-bit type
constexpr int kQueued = 128, kMaxStores = 64, kMaxThreads = 384;
constexpr int kPollNanoseconds = 200, kStuckPolls = 50, kDeadlockPolls = 30'000'000;

// A product, or a commit to `barrier`.
struct Work {
  Product product;
  uint32_t barrier;
};

// The state of one SM's tensor core. It is not tied to an SM, since a preempted CTA may resume on another.
struct Unit {
  alignas(16) Cells cells;
  Work queue[kQueued];
  uint2 stores[kMaxStores][kMaxThreads];  // a cell's index, and its next value
  int store_counts[kMaxThreads];
  int is_allocated;
};

static __device__ Unit units[kUnits];

__device__ inline bool has_completed(ptx::Mbarrier& barrier, uint32_t parity) {
  uint32_t completed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(completed)
               : "r"(barrier.address()), "r"(parity)
               : "memory");
  return __all_sync(kAllLanes, completed);
}

}  // namespace model

template <int kCtas>
struct TensorCore {
  static constexpr bool kReallocatesRegisters = false;  // the MMA warp needs more than a producer's

  __device__ __noinline__ void allocate() {
    if (lane() == 0) {
      int tries = 0;
      while (atomicCAS(&model::units[(blockIdx.x + tries) % model::kUnits].is_allocated, 0, 1)) {
        assert(++tries < 100 * model::kUnits && "tensor memory was left allocated");
      }
      unit = (blockIdx.x + tries) % model::kUnits;
      issued = done = box_phase = is_stuck = 0;
      box_arrived.init(1);
    }
    __syncwarp();
    poison();
  }

  __device__ __noinline__ void deallocate() {
    assert(issued == done && "tensor memory was freed under a product");
    for (int thread = lane(); thread < model::kMaxThreads; thread += kWarp) {
      assert(!__ldcg(own().store_counts + thread) && "tensor memory was freed under a store");
    }
    poison();
    if (lane() == 0) assert(atomicExch(&own().is_allocated, 0) && "tensor memory was freed twice");
  }

  template <class T = Operand>
  __device__ void mma(uint32_t d, SmemDescriptor a, SmemDescriptor b, uint32_t instruction, bool accumulate) {
    issue({{a.bits, b.bits, d, instruction, false, accumulate, std::is_same_v<T, Fp8>}});
  }

  __device__ void mma(uint32_t d, uint32_t a, SmemDescriptor b, uint32_t instruction, bool accumulate) {
    issue({{a, b.bits, d, instruction, true, accumulate}});
  }

  __device__ void commit(ptx::Mbarrier& barrier) { issue({{}, barrier.address()}); }

  // .16x256b: a thread has two neighbouring columns of every eight, in two rows.
  template <int kCount>
  __device__ void load(float (&values)[kCount], uint32_t address) {
    const uint32_t* first = own().cells[0] + first_cell(address, 2 * kCount, 2);
    wait_until_stuck();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = __uint_as_float(__ldcg(first + i / 2 % 2 * 8 * 512 + i / 4 * 8 + i % 2));
  }

  template <int kCount>
  __device__ void store(uint32_t address, const float (&values)[kCount]) {
    const int first = first_cell(address, 2 * kCount, 2);
#pragma unroll
    for (int i = 0; i < kCount; ++i) write(first + i / 2 % 2 * 8 * 512 + i / 4 * 8 + i % 2, __float_as_uint(values[i]));
  }

  // .16x128b: a thread has one column of every four, in two rows.
  template <int kCount>
  __device__ void store_operand(uint32_t address, const uint32_t (&pairs)[kCount]) {
    const int first = first_cell(address, 2 * kCount, 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) write(first + i % 2 * 8 * 512 + i / 2 * 4, pairs[i]);
  }

  __device__ __noinline__ void wait_for_stores() {
    for (int i = 0; i < own().store_counts[threadIdx.x]; ++i) {
      const uint2 pending = own().stores[i][threadIdx.x];
      __stcg(own().cells[0] + pending.x, pending.y);
    }
    own().store_counts[threadIdx.x] = 0;
  }

  // The issuing warp is about to wait at a barrier of the CTA, so this is as far as it goes.
  __device__ __noinline__ void fence_before_sync() {
    if (threadIdx.x / kWarp == kIssuer) {
      while (done < issued) run_next();
      is_stuck = 1;
    }
    __threadfence();
  }

  __device__ void fence_after_sync() { __threadfence(); }

  __device__ __noinline__ void acquire(ptx::Mbarrier& barrier, uint32_t parity) {
    const bool issues = threadIdx.x / kWarp == kIssuer;
    for (int polls = 1; !model::has_completed(barrier, parity); ++polls) {
      assert(polls < model::kDeadlockPolls && "a barrier never completed");
      __nanosleep(model::kPollNanoseconds);
      if (!issues || polls % model::kStuckPolls) continue;
      is_stuck = 1;
      while (done < issued && !run_next());
    }
    if (issues) is_stuck = 0;
    fence_after_sync();
  }

  // Hopper's TMA signals only the CTA that it writes to. So the odd CTA waits for its box, and passes the bytes on.
  __device__ void load_box(uint32_t to, ptx::Mbarrier& full, const CUtensorMap& map, int column, int row,
                           ptx::Eviction eviction, int bytes) {
    if (model::cluster_rank() % kCtas == 0) return ptx::tma_load(to, full, map, column, row, eviction);
    box_arrived.arrive_expect_tx(bytes);
    ptx::tma_load(to, box_arrived, map, column, row, eviction);
    box_arrived.wait(box_phase);
    box_phase ^= 1;
    __threadfence();
    asm volatile(
        "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(ptx::map_to_cta(full.address(), 0)),
        "r"(bytes)
        : "memory");
  }

 private:
  static constexpr int kIssuer = 1;  // the warp
  ptx::Mbarrier box_arrived;
  uint32_t unit, box_phase;
  volatile uint32_t issued, done, is_stuck;

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int even_rank() { return model::cluster_rank() / kCtas * kCtas; }
  __device__ model::Unit& own() const { return model::units[unit]; }

  __device__ uint32_t read(const volatile uint32_t& member, int rank) const {
    return model::read_shared<uint32_t>(ptx::shared_address(const_cast<const uint32_t*>(&member)), rank);
  }

  __device__ void poison() {
    constexpr uint4 kFour = {model::kPoison, model::kPoison, model::kPoison, model::kPoison};
    uint4* cells = reinterpret_cast<uint4*>(own().cells);
    for (int i = lane(); i < sizeof(model::Cells) / sizeof(uint4); i += kWarp) __stcg(cells + i, kFour);
    __threadfence();
    __syncwarp();
  }

  __device__ __noinline__ void issue(model::Work work) {
    assert(threadIdx.x / kWarp == kIssuer && "only one issuing warp is modelled");
    if (!work.barrier) work.product.check(kCtas);
    if (issued - done == model::kQueued) run_next();
    __syncwarp();
    if (lane() == 0) {
      own().queue[issued % model::kQueued] = work;
      issued = issued + 1;
    }
    __syncwarp();
    if (!model::kLate) run_next();
  }

  // Tells whether that was a commit.
  __device__ __noinline__ bool run_next() {
    const model::Work work = own().queue[done % model::kQueued];
    for (int cta = 0; cta < kCtas && !work.barrier; ++cta) {
      work.product.run(model::units[read(unit, even_rank() + cta)].cells, cta, kCtas);
    }
    __threadfence();
    __syncwarp();
    if (work.barrier && lane() < kCtas) {
      asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(
                       ptx::map_to_cta(work.barrier, even_rank() + lane()))
                   : "memory");
    }
    if (lane() == 0) done = done + 1;
    __syncwarp();
    return work.barrier;
  }

  __device__ __noinline__ void wait_until_stuck() const {
    while (!model::kLate && !read(is_stuck, even_rank())) __nanosleep(model::kPollNanoseconds);
    __syncwarp();
  }

  // Of this thread, which has `width` neighbouring columns.
  __device__ __noinline__ int first_cell(uint32_t address, int columns, int width) const {
    const int first_lane = address >> 16, column = address & 0xffff;
    assert(first_lane % 16 == 0 && first_lane / 32 == threadIdx.x / kWarp % 4 && "these are another warp's lanes");
    assert(column + columns <= 512 && "these columns are outside tensor memory");
    assert(__ldcg(&own().is_allocated) && "tensor memory was used after it was freed");
    return (first_lane + lane() / 4) * 512 + column + lane() % 4 * width;
  }

  __device__ __noinline__ void write(uint32_t cell, uint32_t value) {
    if (!model::kLate) return __stcg(own().cells[0] + cell, value);
    const int count = own().store_counts[threadIdx.x]++;
    assert(count < model::kMaxStores && "no warp waits for its stores");
    own().stores[count][threadIdx.x] = {cell, value};
  }
};

}  // namespace gpt2::sm100
