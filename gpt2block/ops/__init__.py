"""Importing this registers the `cuda` and `triton` kernels as `torch.ops.gpt2block.<impl>_<name>`.

`torch.compile` traces each as one opaque node. None has a gradient.
"""

from gpt2block.core.family import STAGES
from gpt2block.families import gpt2
from gpt2block.ops import definition, fused, int4, paged, stages

__all__: list[str] = []  # the operators are public, and these names are not

for _impl in ("cuda", "triton"):
    for _operator in (*fused.OPERATORS, paged.OPERATOR):
        definition.register(_impl, _operator)
    int4.register(_impl)
    for _stage in STAGES:
        stages.register(_impl, gpt2.FAMILY, _stage)
