name: fused
summary: hand-written across stage boundaries
