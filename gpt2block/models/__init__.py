"""Hugging Face's side: blocks and whole models, their weights, and putting our kernels into them."""
