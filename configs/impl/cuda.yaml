name: cuda
summary: hand-written CUDA, one stage at a time
