"""Every stage in Triton."""
