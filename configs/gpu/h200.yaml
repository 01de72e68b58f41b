name: h200
arch: 90
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: H200, fp8: 1979, half: 989, tf32: 495, fp32: 67, memory: 4800}
  - {card: H200 NVL, fp8: 1670, half: 835, tf32: 418, fp32: 60, memory: 4800}
