"""One file for each architecture of block."""

from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.family import Family, HFBlock, HFClasses
from gpt2block.families import gpt2, llama

FAMILIES = {
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
}


def find_family(name: str) -> Family:
    require_choice("family", name, FAMILIES)
    return FAMILIES[name]


def by_model_type() -> dict[str, Family]:
    return {model_type: family for family in FAMILIES.values() for model_type in family.model_types}


def every_class() -> list[tuple[Family, HFClasses]]:
    """Imports each model type's code."""
    return [(family, family.hf_classes(model_type)) for model_type, family in by_model_type().items()]


def family_of(block: HFBlock) -> Family:
    """Goes by the block's submodules, so that a subclass or a wrapper that forwards them is taken too."""
    for family in FAMILIES.values():
        if all(getattr(block, child, None) is not None for child in family.children):
            return family
    known = " or ".join(classes.block.__name__ for _, classes in every_class())
    raise UsageError(f"from_hf takes one {known}, such as model.h[5], not a {type(block).__name__}.")
