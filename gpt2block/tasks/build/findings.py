"""What a build found, and what counts as a fault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpt2block.core.arch import find_arch
from gpt2block.core.spec import Spec
from gpt2block.native.sass import CompiledKernel, Listing

KB = 1024


@dataclass(frozen=True)
class KernelRow:
    impl: str
    stages: tuple[str, ...]
    kernel: CompiledKernel


@dataclass(frozen=True)
class NotCovered:
    impl: str
    stages: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class BuildReport:
    spec: Spec
    rows: tuple[KernelRow, ...]
    not_covered: tuple[NotCovered, ...]
    listings: Mapping[str, Sequence[Listing]]  # of a user's kernels, by the stage that its file runs or `block`

    @property
    def shared_limit(self) -> int:
        """The most shared memory that the card gives one CTA."""
        return find_arch(self.spec.arch).shared_kb * KB

    @property
    def faults(self) -> list[str]:
        return [f"{row.impl}'s {row.kernel.name} {fault}" for row in self.rows for fault in self.faults_of(row.kernel)]

    def faults_of(self, kernel: CompiledKernel) -> list[str]:
        faults = []
        if kernel.spilled:
            faults.append(f"spills {kernel.spilled} bytes per thread. Give each thread a smaller share of the tile.")
        if kernel.shared > self.shared_limit:
            faults.append(
                f"needs {kernel.shared:,} bytes of shared memory, and sm_{self.spec.arch} allows "
                f"{self.shared_limit:,}. Use a smaller tile or fewer stages."
            )
        if kernel.serialised:
            faults.append('has its wgmma serialised: ptxas reports a "Potential Performance Loss".')
        return faults
