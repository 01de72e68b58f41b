"""What a model pickled in format 1 names."""

from gpt2block.models.patching.passes import start_pass

announce = start_pass
