"""task=bench, task=verify and task=ablate: one job on one block, and its tables."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpt2block.core.errors import UsageError
from gpt2block.native import tools
from gpt2block.report.terminal import all_layers, attempt, comparisons, profile, table
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.job import Job
from gpt2block.tasks.common.jobs import case_of, choose_device, execute, job_of
from gpt2block.tasks.common.task import Config, Outcome, Task, key
from gpt2block.tasks.common.variants import ablate, variants_of
from gpt2block.worker.under_tool import SANITIZER


@dataclass
class AttemptConfig(Config):
    """Each task needs a subclass of its own, since Hydra's schema inherits from all of them."""

    watch: bool = key(False, "true runs again whenever a file of yours is saved")
    json: bool = key(False, "true prints each result as one line of JSON, and the tables on standard error")


@dataclass
class BenchConfig(AttemptConfig):
    pass


@dataclass
class AblateConfig(AttemptConfig):
    pass


@dataclass
class VerifyConfig(AttemptConfig):
    sanitize: bool = key(False, "true also runs it under compute-sanitizer")


def prepare_bench(config: Config) -> Job:
    device = choose_device(config.gpu)
    return job_of(config, device, variants_of(config, device, default_baselines=True))


def prepare_verify(config: VerifyConfig) -> Job:
    if config.layer == "all":
        check_all_layers(config)
    device = choose_device(config.gpu)
    if config.sanitize:
        if not device:
            raise UsageError("sanitize=true needs an NVIDIA GPU, and this run is on the CPU. Leave it out.")
        tools.find(SANITIZER)
    return replace(job_of(config, device, variants_of(config, device), timed=False), sanitize=config.sanitize)


def check_all_layers(config: Config) -> None:
    if (profiler := config.profile.name) != "none":
        raise UsageError(f"profile={profiler} watches one block, and layer=all runs them all. Leave one out.")
    case = case_of(config, on_gpu=True)
    needs = {
        "batch=1": case.batch == 1,
        "context=0": not case.context,
        "padding=0": not case.padding,
        "causal=true": case.causal,
        "seq=2 or more": case.seq > 1,
    }
    if missing := [setting for setting, holds in needs.items() if not holds]:
        raise UsageError(f"layer=all predicts one text from its start, so it needs {' and '.join(missing)}.")


def prepare_ablate(config: Config) -> Job:
    device = choose_device(config.gpu)
    variants = variants_of(config, device)
    steps, ablation = ablate(variants[0])
    names = {variant.name for variant in variants}
    variants += tuple(step for step in steps if step.name not in names)
    return replace(job_of(config, device, variants), ablation=ablation)


def run(job: Job, folder: Path, terminal: Terminal) -> Outcome:
    with terminal.progress():
        outcome = execute(job, folder)
    return shown(outcome, terminal)


def shown(outcome: Outcome, terminal: Terminal) -> Outcome:
    if result := outcome.result:
        if result.ablation:
            terminal.out.print(comparisons.ablation_table(result, result.ablation, terminal.out.width))
        elif result.checkpoint.layer == "all":
            terminal.out.print(all_layers.render(result))
        else:
            terminal.out.print(table.render(result, terminal.out.width))
        terminal.out.print(profile.render(result))
        terminal.out.print(attempt.render(result))
    return outcome


BENCH: Task[Any, Job] = Task(
    summary="verify, then time",
    config=BenchConfig,
    prepare=prepare_bench,
    run=run,
    takes=("profile", "context", "page_size", "kv_dtype", "weights", "padding", "trials"),
    sweeps=True,
    launches=True,
    examples={
        "": "the best block for this machine, against the libraries",
        "impl=fused gpu=h100 vs=all": "against every implementation",
        "impl=eager attention=cuda": "swap one stage, and see what the block gains",
        "attention=mine/attention.py": "the same with a kernel of your own",
        "attention=mine/attention.py watch=true": "again at each save, against the last and the best attempt",
        "-m impl=eager,cuda seq=128,1000": "sweep every combination",
        "impl=fused vs=eager profile=nsys": "every kernel under its stage, and a report",
        "workload=decode batch=8": "one new token a row, behind a cache",
        "workload=batch padding=0.25": "rows of different lengths, padded on the left",
    },
)
VERIFY = replace(
    BENCH,
    summary="verify more widely, and do not time",
    config=VerifyConfig,
    prepare=prepare_verify,
    takes=(*BENCH.takes, "layer=all"),
    examples={
        "task=verify layer=all": "every block, the logits and the perplexity",
        "task=verify gpu=cpu impl=triton seq=33": "check Triton kernels without a GPU",
    },
)
ABLATE = replace(
    BENCH,
    summary="swap each stage alone into eager, then all in turn",
    config=AblateConfig,
    prepare=prepare_ablate,
    examples={"task=ablate impl=cuda": "what each stage buys the block"},
)
