"""A released import path."""

from gpt2block.core.errors import Unsupported as Unsupported
