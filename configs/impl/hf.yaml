name: hf
summary: the stock Hugging Face block
