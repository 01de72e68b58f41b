"""Greedy generation with a whole GPT-2."""
