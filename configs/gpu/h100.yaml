name: h100
arch: 90
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: H100, fp8: 1979, half: 989, tf32: 495, fp32: 67, memory: 3350}
  - {card: H100 PCIe, fp8: 1512, half: 756, tf32: 378, fp32: 51, memory: 2000}
  - {card: H100 NVL, fp8: 1670, half: 835, tf32: 418, fp32: 60, memory: 3900}
