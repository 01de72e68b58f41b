"""A user's `.py` or `.cu` file as an `Impl`. docs/reference/contract.md says what a file must hold."""
