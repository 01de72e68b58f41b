name: ncu
summary: what bounds each kernel, from Nsight Compute
