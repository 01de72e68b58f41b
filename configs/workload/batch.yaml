name: batch
batch: 8
seq: 1024
width: 768
dtype: bf16
causal: true
