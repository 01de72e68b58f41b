name: judge
summary: check and time solution=FILE, an entry for LeetGPU
module: gpt2block.cli.judging
