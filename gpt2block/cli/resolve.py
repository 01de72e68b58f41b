"""Checks a config and fills in its defaults, giving a job to run or a set of kernels to build."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpt2block import catalog, memory
from gpt2block.cli import hardware, interpreted
from gpt2block.cli.contenders import BASE, ablate, line_up, subject_of
from gpt2block.cli.schema import Config
from gpt2block.contract import MATMULS, Spec, default_impl
from gpt2block.job import Architecture, Case, Contender, Job, Model, Refusal
from gpt2block.models import locate

RANGES = {"batch": 1, "seq": 1, "context": 0, "width": 1, "heads": 1, "layer": 0, "seed": 0}  # the least of each
ALL = "all"  # for `layer`
LARGEST = 2**31 - 1
MEASURING = ("bench", "verify", "ablate")  # the tasks that become a Job
PROFILED = (*MEASURING, "ladder", "judge")
TASK_OF = {  # the keys that only one task uses
    **dict.fromkeys(("solution", "arch", "seeds"), "judge"),
    **dict.fromkeys(("prompt", "tokens"), "generate"),
    **dict.fromkeys(("stage", "lang"), "new"),
    "ladder": "ladder",
}


@dataclass(frozen=True)
class Build:
    impl: str | None  # None for every implementation that has kernels
    swaps: dict[str, str]
    spec: Spec
    case: Case


def resolve(config: Config, program: str) -> Job | Build:
    check(config)
    return build_of(config, program) if config.task.name == "build" else job_of(config, program)


def check(config: Config) -> None:
    """What is wrong on any machine."""
    if isinstance(config.layer, str):
        check_all_layers(config)
    for key, least in RANGES.items():
        if isinstance(value := getattr(config, key), int) and not least <= value <= LARGEST:
            raise Refusal(f"{key}={value} is out of range. Give a whole number from {least} to {LARGEST}.")
    if not 0 < config.timeout < math.inf:
        raise Refusal(f"timeout={config.timeout:g} is out of range. Give seconds above 0, as in timeout=120.")
    task = config.task.name
    if task == "report" and not config.runs:
        raise Refusal("task=report needs runs=, as in runs=profiles/runs or runs=old,new.")
    if config.runs and task != "report":
        raise Refusal(f"runs= names what to report on, and this is task={task}. Add task=report, or leave runs= out.")
    for key, user in TASK_OF.items():
        if getattr(config, key) is not None and task != user:
            raise Refusal(f"{key}= belongs to task={user}, and this is task={task}. Type task={user}, or leave it out.")
    if config.context and task not in (*MEASURING, "build"):
        raise Refusal(f"task={task} takes no context=. Leave it out.")
    if config.sanitize and task != "verify":
        raise Refusal(f"sanitize=true belongs to task=verify, and this is task={task}. Type task=verify.")
    if config.profile.name != "none" and task not in PROFILED:
        raise Refusal(f"task={task} runs no kernel for profile={config.profile.name} to watch. Leave one of them out.")
    subject_of(config, default_impl="")


def check_all_layers(config: Config) -> None:
    if config.layer != ALL:
        raise Refusal(f"layer={config.layer} cannot be read. Give a whole number, or all with task=verify.")
    if (task := config.task.name) != "verify":
        raise Refusal(
            f"layer=all belongs to task=verify, and this is task={task}. Type task=verify, or name one block."
        )
    if config.profile.name != "none":
        raise Refusal(f"profile={config.profile.name} watches one block, and layer=all runs them all. Leave one out.")
    case = case_of(config, on_gpu=True)
    needs = {"batch=1": case.batch == 1, "context=0": not case.context, "causal=true": case.causal}
    if missing := [setting for setting, holds in {**needs, "seq=2 or more": case.seq > 1}.items() if not holds]:
        raise Refusal(f"layer=all predicts one text from its start, so it needs {' and '.join(missing)}.")


def job_of(config: Config, program: str) -> Job:
    card = hardware.choose_card(config.gpu, program)
    usual = default_impl(card.arch if card else None)
    subject = subject_of(config, usual)
    steps, ablation = ablate(subject) if config.task.name == "ablate" else ((), None)
    contenders = line_up(subject, config, usual, on_gpu=card is not None)
    contenders += tuple(step for step in steps if step.name not in {contender.name for contender in contenders})
    case = case_of(config, on_gpu=card is not None)
    timed = config.task.name != "verify"
    peak = hardware.peak_of(card, case.matmul) if card and timed else None
    profile = profile_of(config, contenders, on_gpu=card is not None, case=case)
    if config.sanitize:
        require_sanitizer(on_gpu=card is not None)
    model = model_of(config, needs_weights=True)
    settings = config.seed, config.timeout, profile, ablation
    all_layers = config.layer == ALL
    checks = not (timed or all_layers), config.sanitize, all_layers
    job = Job(contenders, case, model, card, peak, timed, *settings, *checks)
    memory.require_room(job)
    interpreted.warn(job)
    return job


def require_sanitizer(on_gpu: bool) -> None:
    if not on_gpu:
        raise Refusal("sanitize=true needs an NVIDIA GPU, and this run is on the CPU. Leave it out.")
    from gpt2block.worker import sanitizer

    sanitizer.find()


def profile_of(config: Config, contenders: Sequence[Contender], on_gpu: bool, case: Case | None = None) -> str:
    if (name := config.profile.name) in ("nsys", "ncu"):
        if not on_gpu:
            raise Refusal(f"profile={name} needs an NVIDIA GPU, and this run is on the CPU. Use profile=torch.")
        from gpt2block.profiling import tools

        tools.find(name)
    launches = {contender.launch for contender in contenders if contender.impl == "fused"}
    single = case.seq == 1 and launches - {"chain"} if case and case.context else "single" in launches
    if name == "tiles" and not (on_gpu and single):
        raise Refusal(
            "profile=tiles looks inside fused's single launch, on Hopper. Use impl=fused launch=single with no "
            "context, or impl=fused workload=decode with one new token."
        )
    return name


def build_of(config: Config, program: str) -> Build:
    arch = config.gpu.arch
    if arch is None:
        if not (card := hardware.choose_card(config.gpu, program)):
            raise Refusal("task=build compiles for a GPU, and none is named or present. Add one, as in gpu=h100.")
        arch = card.arch
    subject = subject_of(config, default_impl="")
    case, model = case_of(config, on_gpu=True), model_of(config, needs_weights=False).architecture
    width, heads, scale = model.n_embd, model.n_head, (model.n_embd // model.n_head) ** -0.5
    precision = case.causal, case.dtype, case.matmul
    spec = Spec(
        width, heads, model.inner, model.layer_norm_epsilon, scale, *precision, arch, subject.launch, subject.params
    )
    impl = subject.impl or (BASE if subject.files else None)  # which has no kernels, so only the files are built
    return Build(impl, dict(subject.swaps), spec, case)


def case_of(config: Config, on_gpu: bool) -> Case:
    workload = config.workload
    dtype = config.dtype or (workload.dtype if on_gpu else "fp32")
    catalog.require("dtype", dtype, MATMULS)
    matmul = config.matmul or (workload.matmul if workload.matmul in MATMULS[dtype] else dtype)
    catalog.require("matmul", matmul, dict.fromkeys(name for names in MATMULS.values() for name in names))
    if matmul not in MATMULS[dtype]:
        storage = " or ".join(f"dtype={name}" for name, operands in MATMULS.items() if matmul in operands)
        raise Refusal(f"matmul={matmul} does not go with dtype={dtype}. Use it with {storage}.")
    causal = workload.causal if config.causal is None else config.causal
    context = workload.context if config.context is None else config.context
    batch, seq = config.batch or workload.batch, config.seq or workload.seq
    return Case(batch, seq, causal, dtype, matmul, context, workload.repack)


def model_of(config: Config, needs_weights: bool) -> Model:
    layer = config.layer if isinstance(config.layer, int) else None
    sized = config.width is not None or config.heads is not None
    if config.model.lower() not in ("auto", "random"):
        if sized:
            raise Refusal(f"width and heads size a random model, and model={config.model} has its own. Leave them out.")
        return locate.named(config.model, layer)
    width = config.width or config.workload.width
    if config.model.lower() == "auto" and needs_weights and not sized and width == Architecture().n_embd:
        return locate.pretrained_or_random(layer)
    return locate.random_model(width, config.heads)
