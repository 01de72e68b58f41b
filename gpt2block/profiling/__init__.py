"""The profilers: each is a command prefix for the worker, and a reader of what it wrote."""
