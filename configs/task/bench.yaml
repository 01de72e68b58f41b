name: bench
summary: verify, then time
