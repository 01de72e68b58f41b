name: cuda_mma
summary: cuda's mma.sync kernels, for sm_80 and up
variant: true
