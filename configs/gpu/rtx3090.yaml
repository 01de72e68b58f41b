name: rtx3090
arch: 86
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: RTX 3090, half: 71, tf32: 35.6, fp32: 35.6, memory: 936}
  - {card: RTX 3090 Ti, half: 80, tf32: 40, fp32: 40, memory: 1008}
