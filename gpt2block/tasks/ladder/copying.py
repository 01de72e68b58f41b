"""Times a copy of a LayerNorm's input, as a stage is timed. It is no LayerNorm, so no job would verify it."""

from dataclasses import dataclass

from gpt2block.core.errors import UsageError
from gpt2block.worker.messages import Progress, Request, Session, Stopped


@dataclass
class CopyRequest(Request):
    """Its finding is the `Time` of the driver's copy or of a kernel's. Which is faster depends on the size."""

    def serve(self, session: Session) -> None:
        import torch

        from gpt2block.core.precision import torch_dtype
        from gpt2block.timing.calls import copies, repeats
        from gpt2block.timing.timers import SPANS, GraphTimer, interleave

        job = self.job
        shape = job.case.batch * job.case.seq, job.model.hparams.width
        x = torch.randn(shape, dtype=torch_dtype(job.case.dtype), device=session.device)
        calls = copies(job, ("ln_1",)) * repeats(job, ("ln_1",))

        def by_driver() -> None:
            for _ in range(calls):
                x.clone()

        def by_kernel() -> None:
            for _ in range(calls):
                x.mul(1)

        timers = [("copy", GraphTimer(run, calls, session.device)) for run in (by_driver, by_kernel)]
        interleave(timers, SPANS, lambda owner: session.announce("Timing a copy", owner))
        session.report(min((timer.time for _, timer in timers), key=lambda time: time.median_us))

    def record_crash(self, step: Progress, stopped: Stopped) -> bool:
        raise UsageError(f"A copy could not be timed, so the rungs stand alone. {stopped.reason}")
