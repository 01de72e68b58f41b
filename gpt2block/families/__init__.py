"""One file for each architecture of block."""

from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.family import Family, HFBlock
from gpt2block.families import gpt2

FAMILIES = {
    "gpt2": gpt2.FAMILY,
}


def find_family(name: str) -> Family:
    require_choice("family", name, FAMILIES)
    return FAMILIES[name]


def family_of(block: HFBlock) -> Family:
    """Goes by the block's submodules, so that a subclass or a wrapper that forwards them is taken too."""
    for family in FAMILIES.values():
        if all(getattr(block, child, None) is not None for child in family.children):
            return family
    known = " or ".join(family.hf_classes().block.__name__ for family in FAMILIES.values())
    raise UsageError(f"from_hf takes one {known}, such as model.h[5], not a {type(block).__name__}.")
