"""Hand-written CUDA, one stage at a time: the kernels of `csrc/sm90` or `csrc/sm100`. Other cases go to a backend."""

import functools
from dataclasses import replace

from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import Impl
from gpt2block.core.precision import FLOAT_PRECISIONS, INT4_PRECISIONS
from gpt2block.core.spec import Spec
from gpt2block.impls import _first_contact, _fp8, _paged_attention, cuda_fp32, cuda_mma
from gpt2block.impls._architectures import BLACKWELL, HOPPER, TILE_K, Kernels
from gpt2block.impls._cached_attention import attend_and_append
from gpt2block.impls._cuda_fp8 import make_fp8
from gpt2block.impls._portable_cuda import check_card, check_shape
from gpt2block.native.stages import NativeStages


def backend(kernels: Kernels, stage: str, spec: Spec) -> Impl | None:
    if spec.precision.is_quantised:
        return quantised_backend(kernels, stage, spec)
    if spec.arch is None or stage == "layernorm":
        return None
    is_ours = kernels.cover(stage, spec) and not kernels.defer(spec.tunables(stage), kernels.sources[stage])
    if is_ours and _first_contact.allows(kernels, spec):
        return None
    return cuda_mma.IMPL if spec.matmul in ("bf16", "fp16") else cuda_fp32.IMPL


def check(stage: str, spec: Spec) -> None:
    check_card("cuda", stage, spec, oldest=75)
    check_shape("cuda", stage, spec, multiple=8)


def quantised_backend(kernels: Kernels, stage: str, spec: Spec) -> Impl | None:
    """Only attention has one, since it stays in 16 bits."""
    if spec.precision.is_fp8:
        _fp8.require_card(spec)
    if stage == "layernorm" or (kernels.cover(stage, spec) and _first_contact.allows(kernels, spec)):
        return None
    if stage == "attention":
        return cuda_mma.IMPL
    raise Unsupported(
        f"cuda's kernels for {spec.precision.setting} need Hopper, or Blackwell with their check passed, and widths "
        f"that are multiples of {TILE_K}. Use {stage}=triton, or impl=triton."
    )


def make(name: str, kernels: Kernels) -> Impl:
    stages = NativeStages(kernels.sources, kernels.macros)
    functions = stages.functions()
    functions["attention"] = replace(functions["attention"], with_cache=functools.partial(attend_and_append, stages))
    plain = Impl(
        name=name, check=check, functions=functions, cuda_units=stages.units, paged_units=_paged_attention.units
    )
    in_fp8 = make_fp8(name, kernels, plain, functools.partial(quantised_backend, kernels))

    def dispatch(stage: str, spec: Spec) -> Impl | None:
        return _fp8.instead(in_fp8, spec) or backend(kernels, stage, spec)

    return replace(plain, dispatch=dispatch, precisions=(*FLOAT_PRECISIONS, *INT4_PRECISIONS))


def by_card(stage: str, spec: Spec) -> Impl | None:
    return ON_BLACKWELL if spec.arch in BLACKWELL.archs else ON_HOPPER.dispatch(stage, spec)


ON_HOPPER, ON_BLACKWELL = make("cuda", HOPPER), make("cuda", BLACKWELL)
IMPL = replace(ON_HOPPER, dispatch=by_card)
layernorm, qkv, attention, proj, mlp = (function.call for function in IMPL.functions.values())
pack_qkv, pack_proj, pack_mlp = (function.pack for function in IMPL.functions.values() if function.pack)
