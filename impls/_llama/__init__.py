"""The implementations for Llama blocks. `core/registry.py` says which one stands behind each name."""
