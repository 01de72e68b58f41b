"""What a build found, and what counts as a fault."""

from dataclasses import dataclass

from gpt2block.contract import Spec

KB = 1024
SHARED_LIMITS = {75: 64 * KB, 80: 163 * KB, 87: 163 * KB, 90: 227 * KB, 100: 227 * KB, 103: 227 * KB, 110: 227 * KB}
CONSUMER_SHARED_LIMIT = 99 * KB  # sm_86, sm_89 and sm_120


@dataclass(frozen=True)
class Kernel:
    name: str
    identity: str  # tells apart kernels that share a short name
    registers: int
    static_shared: int  # bytes per CTA
    dynamic_shared: int | None  # None where only the running program knows
    spilled: int  # bytes per thread
    instruction: str  # the strongest multiply-add in the machine code
    serialised: bool = False  # ptxas made each wgmma wait for the one before

    @property
    def shared(self) -> int:
        return self.static_shared + (self.dynamic_shared or 0)


@dataclass(frozen=True)
class Row:
    impl: str
    stages: tuple[str, ...]
    kernel: Kernel


@dataclass(frozen=True)
class Listing:
    """The machine code of one of a user's kernels."""

    key: str  # the stage that its file runs, or `block`
    kernel: str
    opcodes: tuple[tuple[str, int], ...]  # with their counts, the commonest first
    text: str


@dataclass(frozen=True)
class Refusal:
    impl: str
    stages: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Report:
    spec: Spec
    rows: tuple[Row, ...]
    refusals: tuple[Refusal, ...]
    listings: tuple[Listing, ...] = ()

    @property
    def shared_limit(self) -> int:
        """The most shared memory that the card gives one CTA."""
        return SHARED_LIMITS.get(self.spec.arch or 0, CONSUMER_SHARED_LIMIT)

    @property
    def faults(self) -> list[str]:
        return [f"{row.impl}'s {row.kernel.name} {fault}" for row in self.rows for fault in self.faults_of(row.kernel)]

    def faults_of(self, kernel: Kernel) -> list[str]:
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
