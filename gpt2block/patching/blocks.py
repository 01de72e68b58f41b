"""What a model pickled in format 1 names."""

from gpt2block.families import gpt2
from gpt2block.models.patching.blocks import patched_class
from gpt2block.models.patching.kernels import PatchCall

PatchedBlock = patched_class(gpt2.hf_classes("gpt2").block)
Request = PatchCall
