"""The starters for Llama blocks."""
