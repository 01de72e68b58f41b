name: fused_triton
summary: fused's fusions in Triton
variant: true
