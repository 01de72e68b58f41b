name: b200
arch: 100
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: B200, fp8: 4500, half: 2250, tf32: 1100, fp32: 75, memory: 7700}
