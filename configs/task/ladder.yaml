name: ladder
summary: time the rungs from a naive kernel to ours; ladder=NAME picks one
module: gpt2block.cli.ladder
