"""Presents a user's `.py` or `.cu` file as an implementation. docs/own-kernels.md says what a file must hold."""
