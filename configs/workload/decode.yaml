name: decode
batch: 1
seq: 1
context: 1023
width: 768
dtype: bf16
causal: true
