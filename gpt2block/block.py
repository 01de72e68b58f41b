"""A released import path."""

from gpt2block.core.block import Block as Block
from gpt2block.models.from_hf import from_hf as from_hf
