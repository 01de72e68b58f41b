"""Finding a GPT-2, and getting one of its blocks and an input for it."""
