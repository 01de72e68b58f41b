"""Compiles the combinations on the other cores, in the order in which the worker will want them.

It only fills nvcc's and Triton's caches, and nothing waits for it. The worker builds whatever it does not find there,
and so is the one to report a build that fails. It sees no GPU, so it cannot disturb a timing.
"""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from gpt2block.core.family import BLOCK, STAGES
from gpt2block.core.impl import CudaUnit
from gpt2block.core.spec import AttentionMetadata, ForwardContext, Spec
from gpt2block.native import guard, nvcc
from gpt2block.results.job import Job, Variant
from gpt2block.tasks.common.jobs import is_triton_file
from gpt2block.user_kernels.files import Choice, KernelFile
from gpt2block.worker.supervisor import scratch_file

BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
MOST_PROCESSES = 16  # each compiler can take a gigabyte of memory
NICENESS = 10


class Build(NamedTuple):
    """The kernels of one stage, with one setting of its tunables."""

    key: str  # under `params`
    variant: Variant

    @property
    def choice(self) -> Choice:
        return self.variant.swaps.get(self.key, self.variant.impl)


@contextlib.contextmanager
def compiling_ahead(job: Job) -> Iterator[subprocess.Popen[bytes] | None]:
    """Gives the process, if there is anything to compile. On leaving, it and its compilers are gone."""
    if not job.device or not builds_of(job):
        yield None
        return
    command = [sys.executable, "-c", BOOT, *(entry or "." for entry in sys.path)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    quiet = subprocess.DEVNULL
    with scratch_file() as file:
        pickle.dump(job, file)
        file.seek(0)
        with (
            subprocess.Popen(command, env=environment, stdin=file, stdout=quiet, stderr=quiet, process_group=0) as pool,
            guard.killing(pool.pid),
        ):
            yield pool


def builds_of(job: Job) -> list[Build]:
    """Combinations that differ only in another stage share a build."""
    distinct = {
        (key, variant.swaps.get(key, variant.impl), repr(tunables)): Build(key, variant)
        for variant in job.variants
        for key, tunables in variant.params.items()
    }
    return [build for build in distinct.values() if has_kernels(build.choice)]


def has_kernels(choice: Choice) -> bool:
    """A Python file without Triton is not even imported, since it may build an extension for the GPU that it sees."""
    return not isinstance(choice, KernelFile) or choice.path.suffix == ".cu" or is_triton_file(choice)


def main() -> None:
    """Imports PyTorch and Triton once, and then forks."""
    import gpt2block.tasks.build.survey  # noqa: F401

    job = pickle.load(sys.stdin.buffer)
    builds = builds_of(job)
    spare_cores = max(len(os.sched_getaffinity(0)) - 1, 1)
    os.nice(NICENESS)
    with multiprocessing.get_context("fork").Pool(min(spare_cores, MOST_PROCESSES, len(builds))) as pool:
        for pending in [pool.apply_async(compile_build, (build, job)) for build in builds]:
            pending.wait()


def compile_build(build: Build, job: Job) -> None:
    from gpt2block.native.library import ERRORS
    from gpt2block.tasks.build.survey import parts_of
    from gpt2block.user_kernels.load import load

    assert job.device
    spec = Spec(
        **vars(job.model.hparams),
        family=job.model.family,
        precision=job.case.precision,
        causal=job.case.causal,
        arch=job.device.arch,
        launch=build.variant.launch,
        params=build.variant.params,
    )
    stage = STAGES[0] if build.key == BLOCK else build.key
    with contextlib.suppress(Exception):  # the worker will meet it too, and give it as the verdict
        for context in contexts_of(job, spec):
            for part in parts_of(load(build.choice), stage, spec, context, cut=False):  # compiles Triton's kernels
                if part.units:
                    nvcc.build(list(dict.fromkeys([*part.units, CudaUnit(ERRORS, job.device.arch)])))


def contexts_of(job: Job, spec: Spec) -> Iterator[ForwardContext]:
    """The case's shape, and the odd length that is verified too, for which Triton specialises anew."""
    import torch

    from gpt2block.core.kv_cache import allocate_cache
    from gpt2block.native.triton_launch import meta_tensor
    from gpt2block.verify.trials import ODD_LENGTHS, decodes

    case = job.case
    odd = 2, 1 if decodes(case) else ODD_LENGTHS[0]
    for batch, seq in [(case.batch, case.seq), odd] if job.trials == "all" else [(case.batch, case.seq)]:
        cache = None
        if case.context:
            cache = allocate_cache(case.cache_format, meta_tensor(spec), batch, case.context + seq, spec)
        start = torch.empty(batch, dtype=torch.int32, device="meta") if case.padding else None
        yield ForwardContext(batch, seq, AttentionMetadata(cache, start) if case.context or case.padding else None)
