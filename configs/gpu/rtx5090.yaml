name: rtx5090
arch: 120
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: RTX 5090, fp8: 420, half: 210, tf32: 105, fp32: 105, memory: 1792}
