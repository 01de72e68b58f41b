"""Kernels run in a process of their own, so that one which crashes or hangs takes nothing else with it."""
