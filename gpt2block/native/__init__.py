"""Compilers, their tools and the C ABI, and every private PyTorch call."""
