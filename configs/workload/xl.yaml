name: xl
batch: 8
seq: 1024
width: 1600
dtype: bf16
causal: true
