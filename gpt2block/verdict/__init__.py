"""Decides whether a block is right, against Hugging Face in float64. docs/verdict.md gives the rule."""
