name: triton
summary: Triton, one stage at a time
