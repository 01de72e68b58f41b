"""The whole model: loading it, checking it against float64, and generating text with it."""
