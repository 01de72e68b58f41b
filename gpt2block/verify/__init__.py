"""Checks a variant against Hugging Face in float64. docs/reference/verdict.md gives the method."""
