"""One module or folder per implementation. `gpt2block/contract.py` says what each may define."""
