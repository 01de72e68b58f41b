name: leetgpu
batch: 1
seq: 1024
width: 768
dtype: fp32
matmul: fp16
causal: false
repack: true
