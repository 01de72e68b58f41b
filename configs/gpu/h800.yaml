name: h800
arch: 90
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: H800, fp8: 1979, half: 989, tf32: 495, fp32: 67, memory: 3350}
  - {card: H800 PCIe, fp8: 1512, half: 756, tf32: 378, fp32: 51, memory: 2000}
