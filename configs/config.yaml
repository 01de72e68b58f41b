defaults:
  - schema
  - task: bench
  - profile: none
  - gpu: auto
  - workload: prefill
  - impl: null  # fused from sm_80 up, else eager
  - _self_

model: auto
seed: 0
timeout: 120
