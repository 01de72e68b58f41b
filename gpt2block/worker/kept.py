"""What a worker keeps from one request to the next: the trials with their answers, and what it knows of baselines."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gpt2block.results.job import Job, Variant
from gpt2block.results.run import Run
from gpt2block.timing.benchmark import Copies
from gpt2block.verify.trials import Trials
from gpt2block.verify.verifier import Battery
from gpt2block.worker.stamps import stamps

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size


@dataclass
class Kept:
    """All of it follows from `key`. Nothing of a user's file is kept."""

    key: object = None
    trials: Trials | None = None
    battery: Battery | None = None
    verdicts: dict[str, Run] = field(default_factory=dict)  # by the variant's `repr`
    copies: Copies = field(default_factory=Copies)
    _sealed: dict[int, tuple[Tensor, int]] = field(default_factory=dict)  # by `id`, each with its checksum

    def turn_to(self, job: Job) -> None:
        """Lets go of whatever this job cannot use."""
        key = job.case, job.model, stamps(files_in(job.model.folder)), job.seed, job.thorough, job.trials
        if key != self.key:
            self.clear()
            self.key = key
        wanted = {repr(variant) for variant in built_in_baselines(job)}
        self.verdicts = {name: run for name, run in self.verdicts.items() if name in wanted}
        self.copies.blocks = {name: self.copies.blocks.get(name, []) for name in wanted}

    def clear(self) -> None:
        vars(self).update(vars(Kept()))

    def seal(self) -> None:
        """Takes the checksum of each tensor that has none yet."""
        tensors = {id(tensor): tensor for tensor in self._tensors()}
        new = [tensor for name, tensor in tensors.items() if name not in self._sealed]
        self._sealed = {name: entry for name, entry in self._sealed.items() if name in tensors}
        self._sealed |= {id(tensor): (tensor, total) for tensor, total in zip(new, checksums(new), strict=True)}

    def is_intact(self) -> bool:
        """A kernel's stray write can land in any tensor of the process."""
        sealed = self._sealed.values()
        return checksums(tensor for tensor, _ in sealed) == [total for _, total in sealed]

    def _tensors(self) -> Iterator[Tensor]:
        for trial in self.battery.trials if self.battery else ():
            yield from trial.tensors()
        yield from itertools.chain.from_iterable(source.parameters() for source in self.copies.sources)


def built_in_baselines(job: Job) -> list[Variant]:
    return [variant for variant in job.variants[1:] if not variant.files]


def files_in(checkpoint: Path | None) -> Iterable[Path]:
    if checkpoint is None:
        return ()
    return checkpoint.iterdir() if checkpoint.is_dir() else [checkpoint, checkpoint.with_name("config.json")]


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Sums of the bits, which wrap around. A wider type would need a copy of each tensor."""
    bits = (tensor.detach().view(INTEGERS[tensor.element_size()]) for tensor in tensors)
    sums = [integers.sum(dtype=integers.dtype).long() for integers in bits]
    return torch.stack(sums).tolist() if sums else []
