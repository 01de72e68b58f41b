name: llama_decode
family: llama
batch: 1
seq: 1
context: 1023
width: 2048
dtype: bf16
causal: true
