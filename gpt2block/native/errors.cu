// Linked into every library, so that Python can put a returned cudaError_t into words.
#include <cuda_runtime.h>

extern "C" const char* gpt2block_describe_error(int status) { return cudaGetErrorString(cudaError_t(status)); }
