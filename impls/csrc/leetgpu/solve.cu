// The block under LeetGPU's rules: fp32 in and out, no mask, and new weights in every call.
//
// It takes the best of three paths that the build and the card allow: wgmma with sm_90a, mma.sync from sm_80 up, and
// else exact fp32. The first two round their operands to fp16, and keep accumulators and the residual stream in fp32.
// Only scratch memory is kept between calls, and every call writes all of it that it reads.
#define GPT2_DTYPE GPT2_FP16  // of what passes between the stages. The fp32 tensors are spelled `float`
#define GPT2_MATMUL GPT2_FP16
#pragma nv_diag_suppress declared_but_not_referenced  // Hopper's constants, in a build for another card

#include <cstdio>

#include "portable_chain.cuh"
#include "sm90_chain.cuh"

namespace gpt2::leetgpu {

constexpr int kExactTokens = 128;  // up to here attention averages too few rounding errors away for fp16

enum class Path : int { kSimt, kSm80, kSm90 };

// Only device code knows what it was compiled for, and only the driver which of a build's versions it has loaded.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
__device__ Path best_path = Path::kSm90;
#elif __CUDA_ARCH__ >= 800
__device__ Path best_path = Path::kSm80;
#else
__device__ Path best_path = Path::kSimt;
#endif

struct Device {
  Path path;
  char* scratch;
  int rows;  // that the scratch memory has room for

  cudaError_t reserve(int wanted) {
    if (wanted <= rows) return cudaSuccess;
    GPT2_TRY(cudaMemcpyFromSymbol(&path, best_path, sizeof(path)));
    GPT2_TRY(cudaFree(scratch));
    scratch = nullptr;
    rows = 0;
    GPT2_TRY(cudaMalloc(&scratch, Solve::scratch_bytes(wanted)));
    rows = wanted;
    return cudaSuccess;
  }
};

inline cudaError_t run(Solve call) {
  static Device devices[kMaxDevices];
  Device& device = devices[current_device()];
  GPT2_TRY(device.reserve(round_up(call.rows, 1024)));
  call.scratch = device.scratch;
  if (call.rows <= kExactTokens || device.path == Path::kSimt) return run_on_simt(call);
  return device.path == Path::kSm90 ? run_on_sm90(call) : run_on_sm80(call);
}

}  // namespace gpt2::leetgpu

extern "C" void solve(const float* x, float* output, const float* weights, int seq_len) {
  if (seq_len <= 0) return;
  gpt2::leetgpu::Solve call = {x, output, seq_len};
  call.take_weights(weights);
  if (const cudaError_t status = gpt2::leetgpu::run(call)) {
    std::fprintf(stderr, "solve failed: %s\n", cudaGetErrorString(status));
  }
}
