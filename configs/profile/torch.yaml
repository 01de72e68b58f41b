name: torch
summary: a timeline and a trace for Perfetto; works on a CPU too
