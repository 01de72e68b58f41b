name: prefill
batch: 1
seq: 1024
width: 768
dtype: bf16
causal: true
