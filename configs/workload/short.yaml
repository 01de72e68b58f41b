name: short
batch: 1
seq: 128
width: 768
dtype: bf16
causal: true
