name: none
summary: no profiler
