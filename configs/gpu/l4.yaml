name: l4
arch: 89
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: L4, fp8: 242, half: 121, tf32: 60, fp32: 30.3, memory: 300}
