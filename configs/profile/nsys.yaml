name: nsys
summary: a timeline of kernels, from Nsight Systems
