name: build
summary: compile a card's kernels; needs no GPU
