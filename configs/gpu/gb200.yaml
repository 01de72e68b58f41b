name: gb200
arch: 100
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: GB200, fp8: 5000, half: 2500, tf32: 1250, fp32: 80, memory: 8000}
