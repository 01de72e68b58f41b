name: export
summary: write our entries for LeetGPU into out=DIR; needs no GPU
module: gpt2block.cli.exporting
