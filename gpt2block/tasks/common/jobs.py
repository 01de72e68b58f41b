"""From a config to a job on a card, and from the job's lock on that card to its files."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from gpt2block.core import registry
from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.precision import FP8, INT4, Precision, find_precision, matmuls, operand_of
from gpt2block.core.spec import CacheFormat
from gpt2block.models.checkpoints import locate
from gpt2block.native import tools
from gpt2block.profiling.profilers import PROFILERS
from gpt2block.results import folders
from gpt2block.results.job import Case, Device, Job, Model, Peak, Variant
from gpt2block.results.result import CORRECT, COULD_NOT_RUN, Result
from gpt2block.tasks.common.task import Config, Gpu, Outcome, Peaks, group_options, program
from gpt2block.tasks.common.variants import named, page_size_of
from gpt2block.user_kernels.files import Choice, KernelFile, explain, imports_triton
from gpt2block.worker import devices, memory
from gpt2block.worker.benchmark import run_job
from gpt2block.worker.under_tool import ProfileRequest, profile, sanitize, timed_part

log = logging.getLogger(__name__)

PRETRAINED = "gpt2", 768  # the family and the width
RANDOM_KEYS = ("family", "width", "heads", "kv_heads", "head_dim", "inner")
QUICK_TOKENS = 128  # in Triton's interpreter
# After a model's name, these tell its form or its memory. Any other word, such as D, Laptop or MIG, is another card.
PACKAGING = re.compile(r"sxm\d*|pcie|hbm\de?|\d+gb?|ac")


def job_of(config: Config, device: Device | None, variants: Sequence[Variant], timed: bool = True) -> Job:
    """One that is not timed is verified more widely instead."""
    require_choice("trials", config.trials, ("all", "shape"))
    case = case_of(config, on_gpu=device is not None)
    if config.profile.name == "tiles" and case.context:
        variants = with_a_megakernel(variants, case)
    job = Job(
        variants=tuple(variants),
        case=case,
        device=device,
        peak=peak_of(device, case.precision) if device and timed else None,
        profile=profile_of(config, device, traceable=any(has_megakernel(variant, case) for variant in variants)),
        model=model_of(config),
        seed=config.seed,
        timeout=config.timeout,
        timed=timed,
        thorough=not timed and config.layer != "all",
        trials=config.trials,
        all_layers=config.layer == "all",
    )
    memory.require_room(job)
    if not device and (timed or case.batch * case.seq > QUICK_TOKENS):
        warn_of_interpreter(variants)
    return job


def case_of(config: Config, on_gpu: bool) -> Case:
    workload = config.workload
    operand = operand_of(config.matmul, config.weights)
    dtype = config.dtype or (workload.dtype if on_gpu or {FP8.name, INT4} & {operand, config.kv_dtype} else "fp32")
    precision = find_precision(dtype, operand or (workload.matmul if workload.matmul in matmuls(dtype) else None))
    if config.weights and workload.repack:
        raise UsageError(
            f"workload={workload.name} converts the weights in every call, and int4 is made once. Leave one out."
        )
    context = workload.context if config.context is None else config.context
    cache = cache_format_of(config, context, dtype)
    return Case(
        batch=config.batch or workload.batch,
        seq=config.seq or workload.seq,
        causal=workload.causal if config.causal is None else config.causal,
        dtype=dtype,
        matmul=precision.operand.name,
        context=context,
        cache=cache.layout,
        page_size=cache.page_size,
        kv_dtype=cache.kv_dtype,
        repack=workload.repack,
        padding=abs(config.padding),  # -0 is 0
    )


def cache_format_of(config: Config, context: int, dtype: str) -> CacheFormat:
    page_size = page_size_of(config)
    kv_dtype = None if config.kv_dtype == dtype else config.kv_dtype
    if page_size & (page_size - 1):
        raise UsageError(f"page_size={page_size} is no power of two. Give one, such as 16, or 0 for a dense cache.")
    if page_size and not context:
        raise UsageError(f"page_size={page_size} is the layout of a cache, and there is none. Add context=1023.")
    if kv_dtype not in (None, FP8.name) or (kv_dtype and dtype == "fp32"):
        raise UsageError(
            f"kv_dtype={kv_dtype} does not go with dtype={dtype}. A cache has dtype, or fp8 beside 16 bits."
        )
    if kv_dtype and not page_size:
        raise UsageError("kv_dtype=fp8 is for a paged cache. Add page_size=16, and a context= if there is none.")
    return CacheFormat("paged", page_size, kv_dtype) if page_size else CacheFormat()


def model_of(config: Config, needs_weights: bool = True, whole: bool = False) -> Model:
    layer, workload = config.layer if isinstance(config.layer, int) else None, config.workload
    given = [key for key in RANDOM_KEYS if getattr(config, key) is not None]
    if config.model.lower() not in ("auto", "random"):
        if sizes := [key for key in given if key != "family"]:
            advice = f"Leave {' and '.join(sizes)} out."
            raise UsageError(f"{sizes[0]} sizes a random model, and model={config.model} has its own. {advice}")
        model = locate.named(config.model, layer, whole or config.layer == "all")
        if config.family not in (None, model.family.name, kind := model.architecture.model_type):
            raise UsageError(f"model={config.model} is a {kind} model, and family={config.family}. Leave family out.")
        return model
    width, family = config.width or workload.width, config.family or workload.family
    is_pretrained = (family, width) == PRETRAINED and given in ([], ["family"])
    if config.model.lower() == "auto" and needs_weights and is_pretrained:
        return locate.pretrained_or_random(layer)
    head_dim, inner = (None, None) if config.width else (None if config.heads else workload.head_dim, workload.inner)
    return locate.random_model(
        width,
        config.heads,
        family,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim or head_dim,
        inner=config.inner or inner,
    )


def profile_of(config: Config, device: Device | None, traceable: bool = False) -> str:
    name = config.profile.name
    if name in PROFILERS and PROFILERS[name].prefix:
        if not device:
            raise UsageError(f"profile={name} needs an NVIDIA GPU, and this run is on the CPU. Use profile=torch.")
        tools.find(name)
    if name == "tiles" and not (device and traceable):
        raise UsageError(
            "profile=tiles looks inside fused's megakernels, on Hopper. Use impl=fused launch=single with no "
            "context or padding, or impl=fused workload=decode with one new token."
        )
    return name


def has_megakernel(variant: Variant, case: Case) -> bool:
    registered = registry.IMPLS.get(str(variant.impl))
    covered = case.seq == 1 and not case.page_size if case.context else not case.padding
    return bool(registered and registered.traces_tiles and variant.launch == "single" and covered)


def with_a_megakernel(variants: Sequence[Variant], case: Case) -> Sequence[Variant]:
    """For a trace of decode, launch=auto means the megakernel, unless the run has one already."""
    if any(has_megakernel(variant, case) for variant in variants):
        return variants
    singles = (named(variant.impl, "single", {}, {}) for variant in variants)
    return [
        single if variant == named(variant.impl, "auto", {}, {}) and has_megakernel(single, case) else variant
        for variant, single in zip(variants, singles, strict=True)
    ]


def warn_of_interpreter(variants: Sequence[Variant]) -> None:
    if any(is_interpreted(choice) for variant in variants for choice in (variant.impl, *variant.swaps.values())):
        log.warning(
            "On a CPU, Triton's kernels run in its interpreter. That can take many minutes, and its times say nothing "
            "about a GPU. To check them quickly, use task=verify batch=1 seq=33."
        )


def is_interpreted(choice: Choice) -> bool:
    if not isinstance(choice, KernelFile):
        return choice in registry.IMPLS and registry.IMPLS[choice].triton_on_cpu
    return is_triton_file(choice)


def is_triton_file(file: KernelFile) -> bool:
    try:
        return file.path.suffix == ".py" and imports_triton(file.path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # loading it will say so
        return False


def execute(job: Job, folder: Path, measure: Callable[[Job], Result] | None = None) -> Outcome:
    with devices.holding(job.device):
        try:
            result = (measure or run_job)(job)
        except UsageError as error:
            return Outcome(COULD_NOT_RUN, faults=(str(error),))
        return published(job, sanitize(job, result) if job.sanitize else result, folder)


def published(
    job: Job, result: Result, folder: Path, request: Callable[[Job, Path], ProfileRequest] = ProfileRequest
) -> Outcome:
    """Whatever fails here, the outcome has the result, so that its table is printed.

    The result is written before any profiler starts, and again with what that saw.
    """
    written: list[Path] = []
    faults: list[str] = []
    try:
        written.append(folders.publish(folder, result.to_json()))
        if job.profile != "none":
            result, faults = profile(request(timed_part(job, result), folder), result)
            folders.publish(folder, result.to_json())
            if (report := PROFILERS[job.profile].report) and (folder / report).exists():
                written.append(folder / report)
    except Exception as error:
        faults.append(explain(error))
    return Outcome(result.exit_status or (COULD_NOT_RUN if faults else CORRECT), result, tuple(written), tuple(faults))


def choose_device(gpu: Gpu) -> Device | None:
    """None stands for the CPU. A named card is also served by another of the same architecture."""
    if gpu.name == "cpu":
        return None
    found = devices.visible()
    if gpu.name == "auto":
        return found[0] if found else None
    alike = [card for card in found if card.arch == gpu.arch]
    if exact := [card for card in alike if matching(card, gpu.peaks)]:
        return exact[0]
    if alike:
        card = alike[0]
        log.warning("There is no %s here, so this runs on the %s, which is sm_%d too.", gpu.name, card.name, card.arch)
        return card
    here = ", ".join(f"{card.name} (sm_{card.arch})" for card in found) or "no NVIDIA GPU"
    commands = {
        **({"gpu=auto": "run on the card that is here"} if found else {}),
        "gpu=cpu impl=eager": "verify and time on the CPU",
        f"task=build gpu={gpu.name}": "compile that card's kernels",
    }
    offers = "".join(f"\n  {program()} {arguments:26}# {effect}" for arguments, effect in commands.items())
    raise UsageError(
        f"gpu={gpu.name} needs an sm_{gpu.arch} card, and this machine has {here}. These work here:{offers}"
    )


def peak_of(card: Device, precision: Precision) -> Peak | None:
    known = [peaks for gpu in group_options("gpu", Gpu).values() if gpu.arch == card.arch for peaks in gpu.peaks]
    if not (best := max(matching(card, known), key=lambda peaks: len(words(peaks.card)), default=None)):
        log.warning("The peak rates of the %s are not known, so there is no roofline.", card.name)
        return None
    tflops = getattr(best, precision.operand.peak) or best.half  # without FP8, a card can only emulate it
    return Peak(tflops=tflops, gb_per_s=best.memory)


def matching(card: Device, entries: list[Peaks]) -> list[Peaks]:
    return [peaks for peaks in entries if is_model(words(card.name), words(peaks.card))]


def is_model(name: list[str], model: list[str]) -> bool:
    if not set(model) <= set(name):
        return False
    return all(word in model or PACKAGING.fullmatch(word) for word in name[name.index(model[0]) :])


def words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
