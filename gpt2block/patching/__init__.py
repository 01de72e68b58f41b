"""A released import path."""

from gpt2block.models.patching import patch as patch
from gpt2block.models.patching import unpatch as unpatch
