"""Shows where a block's time goes. Profilers run after the timing, in a process of their own: docs/profiling.md."""
