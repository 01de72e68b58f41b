// Put in front of every entry. An entry has a CUDA runtime of its own, and only that knows of a launch that failed.
#include <cuda_runtime.h>

extern "C" const char* gpt2block_last_error() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
