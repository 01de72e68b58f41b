"""Hand-written CUDA, one stage at a time: the kernels of `csrc/sm90` or `csrc/sm100`. Other cases go to a backend."""

import functools
from dataclasses import replace

from gpt2block.core.impl import Impl
from gpt2block.core.spec import Spec
from gpt2block.impls import _first_contact, cuda_fp32, cuda_mma
from gpt2block.impls._architectures import BLACKWELL, HOPPER, Kernels
from gpt2block.impls._cached_attention import attend_and_append
from gpt2block.impls._portable_cuda import check_card, check_shape
from gpt2block.native.stages import NativeStages


def backend(kernels: Kernels, stage: str, spec: Spec) -> Impl | None:
    if spec.arch is None or stage == "layernorm":
        return None
    is_ours = kernels.cover(stage, spec) and not kernels.defer(spec.tunables(stage), kernels.sources[stage])
    if is_ours and _first_contact.allows(kernels, spec):
        return None
    return cuda_mma.IMPL if spec.matmul in ("bf16", "fp16") else cuda_fp32.IMPL


def check(stage: str, spec: Spec) -> None:
    check_card("cuda", stage, spec, oldest=75)
    check_shape("cuda", stage, spec, multiple=8)


def make(name: str, kernels: Kernels) -> Impl:
    stages = NativeStages(kernels.sources, kernels.macros)
    functions = stages.functions()
    functions["attention"] = replace(functions["attention"], with_cache=functools.partial(attend_and_append, stages))
    dispatch = functools.partial(backend, kernels)
    return Impl(name=name, dispatch=dispatch, check=check, functions=functions, cuda_units=stages.units)


def by_card(stage: str, spec: Spec) -> Impl | None:
    return ON_BLACKWELL if spec.arch in BLACKWELL.archs else backend(HOPPER, stage, spec)


ON_BLACKWELL = make("cuda", BLACKWELL)
IMPL = replace(make("cuda", HOPPER), dispatch=by_card)
layernorm, qkv, attention, proj, mlp = (function.call for function in IMPL.functions.values())
pack_qkv, pack_proj, pack_mlp = (function.pack for function in IMPL.functions.values() if function.pack)
