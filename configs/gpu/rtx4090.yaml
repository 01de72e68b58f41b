name: rtx4090
arch: 89
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: RTX 4090, fp8: 330, half: 165, tf32: 82.6, fp32: 82.6, memory: 1008}
