name: a100
arch: 80
peaks:  # from the data sheets: dense TFLOP/s with fp32 accumulation, and GB/s
  - {card: A100, half: 312, tf32: 156, fp32: 19.5, memory: 1555}
  - {card: A100 80GB PCIe, half: 312, tf32: 156, fp32: 19.5, memory: 1935}
  - {card: A100 SXM4 80GB, half: 312, tf32: 156, fp32: 19.5, memory: 2039}
