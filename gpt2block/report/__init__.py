"""Renders results: for the terminal, and as a page, charts and CSV. Needs neither a GPU nor PyTorch."""
