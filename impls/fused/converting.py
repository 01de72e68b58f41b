"""`fused` where the weights are new in every call: the LeetGPU entry's kernels, which pack nothing beforehand.

They convert the weights to fp16 within the call, mostly on SMs that qkv and attention leave idle. Like the challenge,
they have GPT-2 124M's sizes fixed.
"""

import functools
from dataclasses import replace

from torch import Tensor

from gpt2block.core.family import STEPS, Hyperparameters
from gpt2block.core.impl import CudaUnit, Impl
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import ForwardContext, Span, Spec, Weights
from gpt2block.impls import fused_triton
from gpt2block.impls._portable_cuda import CSRC
from gpt2block.impls.fused.abi import ConvertingArgs
from gpt2block.native.library import CFunction, defines, dense, pointers

SIZES = Hyperparameters(width=768, heads=12, kv_heads=12, head_dim=64, inner=3072, eps=1e-5, scale=0.125)
UNIT = CudaUnit(CSRC / "leetgpu/block.cu", 90, defines(find_precision("fp16")))  # fp16 passes between the stages
KERNEL_STAGES = {
    "prepare": ("layernorm",),
    "qkv": ("qkv",),
    "attention": ("attention",),
    "proj": ("proj",),
    "norm_fc": ("layernorm", "mlp"),
    "mlp_out": ("mlp",),
}


def covers(spec: Spec) -> bool:
    is_untuned = spec.launch != "single" and not any(spec.params.values())
    is_its_case = spec.fresh_weights and spec.arch == UNIT.arch and spec.precision == find_precision("fp32", "fp16")
    return is_its_case and is_untuned and replace(spec, **vars(SIZES)) == spec


@functools.cache
def built() -> CFunction:
    return CFunction([UNIT], "converting_block")


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps != STEPS:  # a swap has cut the block
        return fused_triton.IMPL.fuse(steps, weights, spec)
    function = built()
    parameters = weights.keep([dense(tensor) for tensor in weights.parameters])

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = dense(value)
        out = x.new_empty(x.shape)
        args = ConvertingArgs(batch=context.batch, seq=context.seq, causal=spec.causal)
        args.parameters[:] = pointers(parameters)
        args.x, args.out = pointers((x, out))
        function(args, x.device, None)
        return out, out

    return Span(STEPS, IMPL.name, run, kernel_stages=KERNEL_STAGES)


IMPL = Impl(
    name="fused",
    fuse=fuse,
    fallback=fused_triton.IMPL,
    cuda_units=lambda stage, spec: [UNIT],
    kernel_stages=KERNEL_STAGES,
)
