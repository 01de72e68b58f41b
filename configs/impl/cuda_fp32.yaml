name: cuda_fp32
summary: cuda's exact fp32 kernels
variant: true
