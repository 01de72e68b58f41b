"""The process that compares `cuda` and `fused` with `cuda_mma` on a few small cases, or in FP8 with `eager`."""

import functools
import itertools
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.family import STAGES
from gpt2block.core.impl import CudaUnit, Impl
from gpt2block.core.planner import assign, owner, plan, split_heads
from gpt2block.core.precision import torch_dtype
from gpt2block.core.spec import AttentionMetadata, ForwardContext, Spec, Weights, chain
from gpt2block.impls import cuda, cuda_mma, eager, fused
from gpt2block.impls._architectures import TILE_K, Kernels
from gpt2block.impls._first_contact import FAULT, PASSED, TRYING
from gpt2block.impls._llama import cuda as llama_cuda
from gpt2block.impls._llama import fused as llama_fused

Call = Callable[[], Tensor]

MAKERS = {"gpt2": (cuda.make, fused.make), "llama": (llama_cuda.make, llama_fused.make)}
CALL_SECONDS = 30  # a call takes milliseconds, but the card may be shared
ROUNDINGS = 8  # how far a token may be from the reference's, in units of the type's epsilon and of its own norm
FP8_ERROR = 0.25  # of its norm. Values that differ by a 16-bit rounding can get different codes
SHARP = 3.0  # a scale at which a later block of keys overflows the softmax, so that the output is rescaled


class Trial(NamedTuple):
    batch: int
    seq: int
    width: int
    past: int = 0
    padding: int = 0  # of the first row
    causal: bool = True

    def __str__(self) -> str:
        behind = f" behind {self.past}" if self.past else ""
        return f"{self.batch} × {self.seq} × {self.width}{behind}"


# On 148 SMs these reach every tile of the GEMM, and give a CTA several tiles of each kind of kernel.
TRIALS = (
    Trial(1, 128, 64),
    Trial(1, 300, 768, causal=False),
    Trial(1, 1000, 768),
    Trial(3, 700, 768),
    Trial(5, 900, 768),
    Trial(9, 1000, 1024),
    Trial(2, 150, 256, past=200, padding=140),
    Trial(3, 1, 256, past=200, padding=70),
)


@functools.cache
def candidates(kernels: Kernels, family: str) -> tuple[Impl, Impl]:
    unchecked = replace(kernels, check_first=False)
    make_staged, make_fused = MAKERS[family]
    staged = make_staged("cuda", unchecked)
    return staged, make_fused("fused", staged, unchecked)


def spec_for(like: Spec, trial: Trial, kernels: Kernels) -> Spec:
    """With the heads of `like`, since attention is built for those."""
    head_dim = like.head_dim if like.head_dim in kernels.head_dims else TILE_K
    kv_heads = math.ceil(trial.width / (like.group * head_dim))
    return Spec(
        width=trial.width,
        heads=kv_heads * like.group,
        kv_heads=kv_heads,
        head_dim=head_dim,
        inner=4 * trial.width,
        eps=1e-5,
        scale=head_dim**-0.5,
        lacks=like.lacks,
        family=like.family,
        precision=like.precision,
        causal=trial.causal,
        arch=like.arch,
    )


def units(kernels: Kernels, like: Spec) -> list[CudaUnit]:
    """Everything that the probe compiles."""
    spec = spec_for(like, TRIALS[0], kernels)
    pairs = itertools.product((*candidates(kernels, like.family.name), reference_for(spec)), STAGES)
    return list(
        dict.fromkeys(unit for impl, stage in pairs for unit in owner(impl, stage, spec).cuda_units(stage, spec))
    )


def reference_for(spec: Spec) -> Impl:
    return eager.IMPL if spec.precision.is_quantised else cuda_mma.IMPL


def block_of(impl: Impl, spec: Spec, trial: Trial) -> Call:
    """A call that gives what the block adds to its input. Every implementation gets the same random values."""
    generator = torch.Generator("cuda").manual_seed(0)

    def normal(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, device="cuda")).to(torch_dtype(spec.dtype))

    def parameter(shape: tuple[int, ...], dtype: str) -> Tensor:
        return normal(*shape, scale=min(shape) ** -0.5 if len(shape) > 1 else 1).to(torch_dtype(dtype))

    spans = plan(assign(dict.fromkeys(STAGES, impl), spec), Weights.made_up(spec, parameter), spec).spans
    x, metadata = normal(trial.batch * trial.seq, trial.width), None
    if trial.past:
        k, v = normal(2, trial.batch, spec.kv_heads, trial.past + trial.seq, spec.head_dim)
        past, start = torch.zeros(2, trial.batch, dtype=torch.int32, device="cuda")
        start[0] = trial.padding
        metadata = AttentionMetadata(DenseCache(k, v, past + trial.past), start)
    run, context = chain([span.run for span in spans]), ForwardContext(trial.batch, trial.seq, metadata)
    return lambda: run(x, x, context)[0].float() - x.float()


def attention_of(impl: Impl, spec: Spec) -> Call:
    """Alone, since scores this sharp would magnify the differences in a block's qkv."""
    generator = torch.Generator("cuda").manual_seed(0)
    qkv = torch.randn(600, spec.qkv_width, generator=generator, device="cuda").to(torch_dtype(spec.dtype))
    function = owner(impl, "attention", spec).functions[spec.family.signatures["attention"].function]
    return lambda: function.call(*split_heads(qkv, 1, len(qkv), spec), True, SHARP).flatten(0, 2).float()


def fault_of(call: Call, expected: Tensor, spec: Spec) -> str | None:
    signal.alarm(CALL_SECONDS)  # which ends the process, wherever it is stuck
    try:
        got, again = call().cpu(), call().cpu()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"failed: {str(error).splitlines()[0].rstrip('.')}"
    finally:
        signal.alarm(0)
    allowed = FP8_ERROR if spec.precision.is_fp8 else ROUNDINGS * torch.finfo(torch_dtype(spec.dtype)).eps
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    if wrong := int((~(errors <= allowed)).sum()):
        return f"gave {wrong} of {len(errors)} rows wrong"
    return None if torch.equal(got, again) else "gave other bits the second time"


def comparisons(kernels: Kernels, like: Spec) -> Iterator[tuple[str, Call, Tensor]]:
    """A name, a call of the kernels, and the reference's result."""
    for trial in TRIALS:
        spec = spec_for(like, trial, kernels)
        expected = block_of(reference_for(spec), spec, trial)().cpu()
        for impl in candidates(kernels, like.family.name):
            yield f"{impl.name} on {trial}", block_of(impl, spec, trial), expected
    (staged, _), spec = candidates(kernels, like.family.name), spec_for(like, TRIALS[-1], kernels)
    yield "attention on sharp scores", attention_of(staged, spec), attention_of(cuda_mma.IMPL, spec)().cpu()


def main() -> None:
    kernels, like, card = pickle.load(sys.stdin.buffer)
    torch.cuda.set_device(card)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # in case the parent ignores it
    for name, call, expected in comparisons(kernels, like):
        print(f"{TRYING}{name}")
        if fault := fault_of(call, expected, like):
            print(f"{FAULT}{fault}")
            break
    else:
        print(PASSED)
    os._exit(0)  # an orderly shutdown can hang on a broken CUDA context
