name: eager
summary: plain PyTorch
