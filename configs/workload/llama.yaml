name: llama
family: llama
batch: 1
seq: 1024
width: 2048
dtype: bf16
causal: true
