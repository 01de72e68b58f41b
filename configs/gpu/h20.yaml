name: h20
arch: 90
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: H20, fp8: 296, half: 148, tf32: 74, fp32: 44, memory: 4000}
