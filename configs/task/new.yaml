name: new
summary: write a kernel to start from
module: gpt2block.cli.new
