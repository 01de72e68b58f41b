"""The main request: verify each variant, and time those that passed."""

import functools
import logging
from dataclasses import dataclass, replace

from gpt2block.core.errors import Unsupported
from gpt2block.results.job import Job, Variant
from gpt2block.results.result import Input, Result
from gpt2block.results.run import Run
from gpt2block.worker.messages import Progress, Request, Session, Stopped
from gpt2block.worker.supervisor import Lender, Supervisor

log = logging.getLogger(__name__)


def run_job(job: Job, lend: Lender | None = None) -> Result:
    """Raises UsageError if the job cannot run at all."""
    request = BenchmarkRequest(job)
    supervisor = Supervisor(request, lend=lend)
    supervisor.run()
    return supervisor.result((request.runs[variant.name] for variant in job.variants), request.input)


@dataclass
class BenchmarkRequest(Request):
    """Its findings are what the input was made from, and each variant's final run."""

    @property
    def input(self) -> Input | None:
        return next((finding for finding in self.findings if not isinstance(finding, Run)), None)

    @property
    def runs(self) -> dict[str, Run]:
        return {finding.name: finding for finding in self.findings if isinstance(finding, Run)}

    @property
    def left(self) -> tuple[Variant, ...]:
        return tuple(variant for variant in self.job.variants if variant.name not in self.runs)

    def serve(self, session: Session) -> None:
        from gpt2block.timing.benchmark import Benchmark, Copies
        from gpt2block.verify.trials import prepare
        from gpt2block.verify.verifier import Verifier
        from gpt2block.worker.kept import Kept, built_in_baselines
        from gpt2block.worker.session import outcome

        job = replace(self.job, variants=self.left)
        if job.all_layers:
            from gpt2block.verify.model import check_model  # imports more of transformers than a block needs

            check = functools.partial(check_model, job=job, device=session.device, announce=session.announce)
            session.report("text")
            for variant in job.variants:
                session.report(outcome(variant, check, session))
            return
        kept = session.kept or Kept()
        kept.turn_to(self.job)
        if not kept.trials:
            session.announce(f"Loading {job.model.name}" if job.model.folder else "Making random weights")
            kept.trials = prepare(job, session.device)
        trials = kept.trials
        session.report(trials.input)
        session.announce("Computing the float64 reference")
        try:
            verifier = Verifier(job, trials, session.announce, kept.battery)
        except Unsupported as reason:  # the model has an option that no stage has
            for variant in job.variants:
                session.report(Run(variant.name, "unsupported", str(reason)))
            return
        kept.battery = verifier.battery
        if session.kept:
            kept.seal()
        to_time = {}
        for variant in job.variants:
            run = kept.verdicts.get(repr(variant)) or outcome(variant, verifier.verdict, session)
            if run.verdict == "pass" and variant in built_in_baselines(self.job):
                kept.verdicts[repr(variant)] = run
            if run.verdict == "pass" and job.timed:
                to_time[run.name] = run
            else:
                session.report(run)
        if to_time:
            for run in Benchmark(job, trials, session.announce, session.read_clock, kept.copies).run(to_time).values():
                session.report(run)
        if any(run.verdict == "fail" for run in self.runs.values()):  # packed weights have no checksum
            kept.copies = Copies()

    def record_crash(self, step: Progress, stopped: Stopped) -> bool:
        if step.owner is None:
            return super().record_crash(step, stopped)
        if stopped.uncapturable:
            log.warning("%s cannot run in a CUDA graph (%s), so it is timed without one.", step.owner, stopped.reason)
            variants = (replace(v, capturable=False) if v.name == step.owner else v for v in self.job.variants)
            self.job = replace(self.job, variants=tuple(variants))
        else:
            self.record(Run(step.owner, "error", stopped.reason))
        return bool(self.left)
