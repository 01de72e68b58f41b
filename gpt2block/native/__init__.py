"""Building CUDA sources with nvcc and calling them through a C ABI."""
