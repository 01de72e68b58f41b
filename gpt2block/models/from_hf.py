"""Builds a `Block` on a Hugging Face block's parameters."""

import functools
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from gpt2block.core import nvtx, planner
from gpt2block.core.block import Block, on_device
from gpt2block.core.errors import Unsupported, require_choice
from gpt2block.core.family import BLOCK, STAGES, Family, HFBlock
from gpt2block.core.precision import dtype_name, find_precision
from gpt2block.core.registry import default_impl
from gpt2block.core.spec import LAUNCHES, OpenRange, Spec, Weights
from gpt2block.families import family_of
from gpt2block.native import nvcc
from gpt2block.native.stages import arch_of
from gpt2block.results.job import Case, Variant
from gpt2block.user_kernels.files import choose
from gpt2block.user_kernels.load import load

compile_once = functools.cache(nvcc.compile_all)  # or every block of a model would hash the same sources again


def from_hf(
    block: nn.Module,
    impl: str | None = None,
    *,
    causal: bool = True,
    matmul: str | None = None,
    launch: str = "auto",
    params: Mapping[str, Mapping[str, Any]] | None = None,
    **stages: str | None,
) -> Block:
    """An inference-only block that shares the parameters of a Hugging Face `GPT2Block`.

    `impl` runs every stage that is not named as a keyword, as in `attention="cuda"`. Left out, it is `fused` on a
    GPU from sm_80 up and `eager` elsewhere. `matmul` is the operand type, the parameters' own unless set. `params`
    holds tunables by stage. Raises ValueError for a wrong argument or a case that a kernel does not cover.
    """
    for stage in stages:
        require_choice("stage", stage, STAGES)
    for stage in params or {}:
        require_choice("stage", stage, (*STAGES, BLOCK))
    require_choice("launch", launch, LAUNCHES)
    chosen = "" if impl is None else choose("impl", impl)
    swaps = {stage: choose(stage, name) for stage, name in stages.items() if name is not None}
    return build_block(block, Variant("", chosen, swaps, launch=launch, params=params or {}), matmul, causal=causal)


def arguments_of(variant: Variant, case: Case) -> dict[str, Any]:
    """For `from_hf` or `patch`, on a causal model."""
    return dict(impl=variant.impl, matmul=case.matmul, launch=variant.launch, params=variant.params, **variant.swaps)


def build_block(source: HFBlock, variant: Variant, matmul: str | None, **settings: Any) -> Block:
    """`settings` are fields of `Spec`: `causal`, and what a profiler adds."""
    children = {name: getattr(source, name) for name in family_of(source).children}
    return Block(children, functools.partial(make_plan, source, variant, matmul, settings))


def make_plan(source: HFBlock, variant: Variant, matmul: str | None, settings: Mapping[str, Any]) -> planner.Plan:
    """For the parameters as they are now. The CUDA sources of all the stages are compiled at once, in parallel."""
    weights = read_weights(source, family_of(source))
    spec = read_spec(weights, matmul, launch=variant.launch, params=variant.params, **settings)
    impl = variant.impl or default_impl(spec.arch)
    with torch.no_grad(), on_device(weights["qkv"][0].device):
        owners = planner.assign({stage: load(variant.swaps.get(stage, impl)) for stage in STAGES}, spec)
        compile_once(tuple(unit for stage, owner in owners.items() for unit in owner.cuda_units(stage, spec)))
        return planner.plan(owners, weights, spec)


def read_weights(source: HFBlock, family: Family) -> Weights:
    kinds = {f"{p.dtype} on {p.device}" for child in family.children for p in getattr(source, child).parameters()}
    if len(kinds) > 1:
        raise Unsupported(f"The block's parameters mix {' and '.join(sorted(kinds))}. Convert it with .to() first.")
    steps = family.parameters.items()
    return Weights(source, {step: tuple(attrgetter(key)(source).detach() for key in keys) for step, keys in steps})


def read_spec(weights: Weights, matmul: str | None, open_range: OpenRange | None = None, **settings: Any) -> Spec:
    family, like = family_of(weights.source), weights["qkv"][0]
    return Spec(
        **vars(family.read_hparams(weights.source)),
        family=family,
        precision=find_precision(dtype_name(like.dtype), matmul),
        arch=arch_of(like.device),
        open_range=open_range or nvtx.if_listening(),
        **settings,
    )
