// Kernels that task=build must read correctly, most of them wrong on purpose. They are never launched.
#include "../../../impls/csrc/common/launch.cuh"

namespace faulty {

__global__ void modest(float* x) {
  __shared__ float staged[256];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = fmaf(staged[255 - threadIdx.x], x[0], x[1]);
}

template <int kVersion>
__global__ void greedy(int* x) {
  extern __shared__ int dynamic[];
  *x = dynamic[*x];
}

// 1,024 threads leave 64 registers each.
__global__ void __launch_bounds__(1024) spilling(volatile float* x) {
  constexpr int kLive = 100;
  float live[kLive];
#pragma unroll
  for (int i = 0; i < kLive; ++i) live[i] = x[i];
#pragma unroll
  for (int i = 0; i < kLive; ++i) x[i] = live[kLive - 1 - i];
}

// Touches its accumulators while the wgmma may still be writing them.
__global__ void impatient(float* x, uint64_t a, uint64_t b, int count) {
  float d[4] = {};
  for (int i = 0; i < count; ++i) {
    asm volatile("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "l"(a), "l"(b));
    d[0] *= x[i];
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "l"(b), "l"(a));
    asm volatile("wgmma.commit_group.sync.aligned;");
    asm volatile("wgmma.wait_group.sync.aligned 0;");
  }
  *x = d[0] + d[1] + d[2] + d[3];
}

}  // namespace faulty

extern "C" int launch_some(float* floats, int* ints) {
  const gpt2::Launch how = {1, 256, nullptr};
  GPT2_TRY((gpt2::launch<faulty::modest, 512>(how, floats)));
  GPT2_TRY((gpt2::launch<faulty::greedy<1>, 232448>(how, ints)));
  return gpt2::launch<faulty::greedy<2>, 232449>(how, ints);
}
