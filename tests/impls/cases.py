"""The implementations and precisions that the kernel tests run. Select them with `-k`, as in `-k "triton and bf16"`.

An id reads `impl[-launch]-dtype[-matmul]-device`. `-k fused-`  leaves out `fused_triton`, and `-k cuda-` `cuda_mma`.
"""

import functools
from dataclasses import dataclass

import pytest
import torch

import gpt2block
from gpt2block.core.planner import owner
from gpt2block.core.precision import torch_dtype
from gpt2block.impls.ladder.rungs import HOPPER, RUNGS
from gpt2block.user_kernels.load import load
from tests.blackwell.on_hopper import DTYPES
from tests.impls import reference


@dataclass(frozen=True)
class Case:
    impl: str
    dtype: str
    matmul: str
    device: str
    launch: str = "auto"
    hopper: bool = False  # it runs on no other card

    def __str__(self):
        precision = self.dtype if self.matmul == self.dtype else f"{self.dtype}-{self.matmul}"
        launch = "" if self.launch == "auto" else f"-{self.launch}"
        return f"{self.impl}{launch}-{precision}-{'gpu' if self.on_gpu else 'cpu'}"

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def marks(self):
        if not self.on_gpu:
            return []
        if self in TCGEN05:
            return [pytest.mark.hopper, pytest.mark.tcgen05_model]
        return [pytest.mark.hopper if self.hopper or self.launch == "single" else pytest.mark.gpu]

    @property
    def width(self):
        """GPT-2's own on a GPU. The interpreter is slow, so a CPU gets two heads."""
        return 768 if self.on_gpu else 128

    def normal(self, *shape, seed=0):
        like = torch.empty(0, dtype=torch_dtype(self.dtype), device=self.device)
        return reference.normal(*shape, like=like, seed=seed)

    def source(self, width=None, head_dim=64):
        width = width or self.width
        return reference.hf_block(width, width // head_dim, self.dtype, self.device)

    @functools.cache  # noqa: B019
    def block(self, width=None, head_dim=64, causal=True):
        return self.build(self.source(width, head_dim), causal=causal)

    def build(self, source, **options):
        return gpt2block.from_hf(source, self.impl, matmul=self.matmul, launch=self.launch, **options)

    def run_stage(self, stage, *args, head_dim=64, **params):
        """Calls the stage function that a block of this case would, with nothing packed beforehand."""
        function = self.stage_function(stage, source := self.source(head_dim=head_dim))
        return function.call(*args, **function.keywords(stage, reference.spec_of(source, self.matmul)), **params)

    def stage_function(self, stage, source):
        return owner(load(self.impl), stage, reference.spec_of(source, matmul=self.matmul)).functions[stage]


def cases(device, impl, *precisions):
    return [Case(impl, precision[:4], precision.rpartition("-")[2], device) for precision in precisions]


def rungs(stage):
    """The ladder's own kernels for a stage, in each of their types. Its other rungs are production kernels."""
    return [
        Case(f"ladder.{rung.name}", dtype, dtype, "cuda", hopper=rung.archs == HOPPER)
        for rung in RUNGS
        if rung.source and stage in rung.stages
        for dtype in rung.dtypes
    ]


EVERY_PRECISION = ("bf16", "fp16", "fp32", "fp32-tf32", "fp32-fp16")
TCGEN05 = [  # the Blackwell kernels on an H100
    Case(f"{impl}_{schedule}", dtype, dtype, "cuda") for schedule, dtype in DTYPES.items() for impl in ("cuda", "fused")
]
TCGEN05 += cases("cuda", "cuda_late", "bf16-fp8")
FP8 = [
    Case("cuda", "bf16", "fp8", "cuda", hopper=True),
    Case("fused", "fp16", "fp8", "cuda", hopper=True),
    Case("triton", "bf16", "fp8", "cuda", hopper=True),
    Case("libs", "bf16", "fp8", "cuda", hopper=True),
    *cases("cpu", "triton", "fp16-fp8"),
]
ALL = [
    *TCGEN05,
    *FP8,
    *cases("cuda", "cuda", "bf16", "fp16"),
    *cases("cuda", "fused", "bf16", "fp16"),
    *(Case("fused", dtype, dtype, "cuda", "single") for dtype in ("bf16", "fp16")),
    *cases("cuda", "cuda_mma", "bf16", "fp16", "fp32-fp16"),
    *cases("cuda", "cuda_fp32", "fp32"),
    *cases("cuda", "triton", *EVERY_PRECISION),
    *cases("cuda", "fused_triton", *EVERY_PRECISION),
    *cases("cuda", "libs", "bf16", "fp32", "fp32-fp16"),
    *cases("cpu", "triton", "fp16", "fp32"),
    *cases("cpu", "fused_triton", "fp16", "fp32"),
]
GPU = [case for case in ALL if case.on_gpu]
STAGED = [case for case in ALL if not case.impl.startswith("fused")]  # those with a function for every stage


def each(selection):
    """Runs a test once for every case of `selection`, which it gets as `case`."""
    params = [pytest.param(case, id=str(case), marks=case.marks) for case in selection]
    return pytest.mark.parametrize("case", params)


def each_stage(stages, selection):
    """Runs a test for every stage, with each case of `selection` and each of the stage's `rungs`."""
    params = [
        pytest.param(case, stage, id=f"{case}-{stage}", marks=case.marks)
        for stage in stages
        for case in (*selection, *rungs(stage))
    ]
    return pytest.mark.parametrize(("case", "stage"), params)


def either_mask(test):
    return pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])(test)
