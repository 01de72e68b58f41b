"""What a model pickled in format 1 names."""

from gpt2block.families import gpt2
from gpt2block.models.patching import PatchCall, patched_class

PatchedBlock = patched_class(gpt2.FAMILY)
Request = PatchCall
