"""Builds a `Block` on a Hugging Face block's parameters."""

import functools
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn

from gpt2block.core import int4, nvtx, planner
from gpt2block.core.block import Block, on_device
from gpt2block.core.errors import Unsupported, UsageError, require_choice
from gpt2block.core.family import BLOCK, SWAPS, Family, HFBlock
from gpt2block.core.fusions import canonical, identifier, keys_in_use, require_disjoint
from gpt2block.core.precision import dtype_name, find_precision, operand_of
from gpt2block.core.registry import default_impl
from gpt2block.core.spec import LAUNCHES, OpenRange, Spec, Weights
from gpt2block.families import family_of
from gpt2block.models.dropping import drop_weights, require_weights
from gpt2block.native import nvcc
from gpt2block.native.stages import arch_of
from gpt2block.results.job import Case, Variant
from gpt2block.user_kernels.files import choose
from gpt2block.user_kernels.load import load

T = TypeVar("T")

compile_once = functools.cache(nvcc.compile_all)  # or every block of a model would hash the same sources again


def from_hf(
    block: nn.Module,
    impl: str | None = None,
    *,
    causal: bool = True,
    matmul: str | None = None,
    weights: str | None = None,
    launch: str = "auto",
    params: Mapping[str, Mapping[str, Any]] | None = None,
    keep_weights: bool = True,
    **stages: str | None,
) -> Block:
    """An inference-only block that shares the parameters of a Hugging Face block: GPT-2's, Llama's or Qwen's.

    `impl` runs every stage that is not named as a keyword, as in `attention="cuda"`. Left out, it is `fused` on a
    GPU from sm_80 up and `eager` elsewhere. `matmul` is the operand type, the parameters' own unless set.
    `weights="int4"` quantises the linear layers. `params` holds tunables by stage. A file that fuses two steps is named
    as `layernorm_qkv="mine.py"`, or under the command line's `layernorm+qkv`. `keep_weights=False` frees the original
    matrices for good, once they are packed.

    Raises ValueError for a wrong argument or a case that a kernel does not cover.
    """
    named = by_key(stages, SWAPS)
    tunables = by_key(params or {}, (*SWAPS, BLOCK))
    require_choice("launch", launch, LAUNCHES)
    chosen = "" if impl is None else choose("impl", impl)
    swaps = {key: choose(key, name) for key, name in named.items() if name is not None}
    require_disjoint(swaps)
    built = build_block(
        block, Variant("", chosen, swaps, launch=launch, params=tunables), operand_of(matmul, weights), causal=causal
    )
    if not keep_weights:
        drop_weights(built)
    return built


def by_key(given: Mapping[str, T], known: Sequence[str]) -> dict[str, T]:
    """With each fusion under its key, however it was spelled."""
    found: dict[str, T] = {}
    for name, value in given.items():
        require_choice("stage", key := canonical(str(name)), known)
        if key in found:
            raise UsageError(f"{key} is given twice, also as {identifier(key)}. Leave one of them out.")
        found[key] = value
    return found


def arguments_of(variant: Variant, case: Case) -> dict[str, Any]:
    """For `from_hf` or `patch`, on a causal model."""
    operand = {} if variant.unquantised else {"weights" if case.precision.is_int4 else "matmul": case.matmul}
    return dict(impl=variant.impl, **operand, launch=variant.launch, params=variant.params, **variant.swaps)


def build_block(source: HFBlock, variant: Variant, matmul: str | None, **settings: Any) -> Block:
    """`settings` are fields of `Spec`: a case's, and what a profiler adds."""
    children = {name: getattr(source, name) for name in family_of(source).children}
    return Block(children, functools.partial(make_plan, source, variant, matmul, settings))


def make_plan(source: HFBlock, variant: Variant, matmul: str | None, settings: Mapping[str, Any]) -> planner.Plan:
    """For the parameters as they are now. The CUDA sources of all the stages are compiled at once, in parallel."""
    weights = read_weights(source, family_of(source))
    spec = read_spec(
        weights, None if variant.unquantised else matmul, launch=variant.launch, params=variant.params, **settings
    )
    if spec.precision.is_int4:
        for step, keys in spec.family.parameters.items():
            for key, tensor in zip(keys, weights[step], strict=True):
                if tensor is not None and tensor.dim() == 2:
                    int4.require_finite(key, tensor)
    impl = variant.impl or default_impl(spec.arch)
    with torch.no_grad(), on_device(weights["qkv"][0].device):
        choices = {key: load(variant.swaps.get(key, impl)) for key in keys_in_use(variant.swaps)}
        owners = planner.assign(choices, spec)
        compile_once(tuple(unit for key, owner in owners.items() for unit in owner.cuda_units(key, spec)))
        return planner.plan(owners, weights, spec)


def read_weights(source: HFBlock, family: Family) -> Weights:
    for child in family.children:
        require_weights(getattr(source, child))
    kinds = {f"{p.dtype} on {p.device}" for child in family.children for p in getattr(source, child).parameters()}
    if len(kinds) > 1:
        raise Unsupported(f"The block's parameters mix {' and '.join(sorted(kinds))}. Convert it with .to() first.")
    lacks, kept = family.read_hparams(source).lacks, []
    device = attrgetter(family.parameters["qkv"][0])(source).device

    def read(key: str) -> torch.Tensor | None:
        if not family.is_shared(key):
            return None if key in lacks else attrgetter(key)(source).detach()
        module, _, name = key.partition(".")
        kept.append(getattr(family.shared[module](source), name).to(device, torch.float32, copy=True))
        return kept[-1]

    return Weights(source, {step: tuple(map(read, keys)) for step, keys in family.parameters.items()}, kept)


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
