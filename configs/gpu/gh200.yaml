name: gh200
arch: 90
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: GH200, fp8: 1979, half: 989, tf32: 495, fp32: 67, memory: 4000}
  - {card: GH200 HBM3e, fp8: 1979, half: 989, tf32: 495, fp32: 67, memory: 4900}
