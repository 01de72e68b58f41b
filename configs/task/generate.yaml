name: generate
summary: continue prompt=TEXT by tokens=N, and race Hugging Face's generate
module: gpt2block.cli.generate
