"""task=build: compiles the kernels that a card would run, and reads the machine code. Needs no GPU."""
