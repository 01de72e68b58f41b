"""Who takes part in a run: the subject, those named by `vs`, and the steps of an ablation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpt2block import catalog
from gpt2block.cli import groups
from gpt2block.cli.compose import VS_EXAMPLE
from gpt2block.cli.schema import Config, Impl
from gpt2block.contract import LAUNCHES, STAGES
from gpt2block.job import Ablation, Contender, Refusal
from gpt2block.own import files
from gpt2block.own.files import BLOCK, KernelFile

BASE = "eager"  # of an ablation


def subject_of(config: Config, default_impl: str) -> Contender:
    swaps = {stage: name for stage in (BLOCK, *STAGES) if (name := getattr(config, stage)) is not None}
    changes = {**swaps, "launch": config.launch, "params": config.params}
    return changed(plain(config.impl.name if config.impl else default_impl), changes)


def line_up(subject: Contender, config: Config, default_impl: str, on_gpu: bool) -> tuple[Contender, ...]:
    """The subject and then its opponents, under unique names."""
    if config.vs is not None:
        others = [contender for entry in config.vs for contender in opponents(entry, subject)]
    elif config.task.name == "bench":
        usual = dict.fromkeys((config.impl.name if config.impl else default_impl, "libs" if on_gpu else "hf"))
        others = [plain(name) for name in usual if name != subject.name]
    else:
        others = []
    everyone, seen = [], []
    for contender in (subject, *others):
        seen.append(contender.name)
        count = seen.count(contender.name)
        everyone.append(contender if count == 1 else replace(contender, name=f"{contender.name} #{count}"))
    return tuple(everyone)


def opponents(entry: Any, subject: Contender) -> list[Contender]:
    if isinstance(entry, Mapping):
        return [changed(subject, entry)]
    if not isinstance(entry, str):
        raise Refusal(f"vs holds {entry}, which is neither a name nor a set of overrides. Type it as in {VS_EXAMPLE}.")
    if files.is_path(entry):
        key = next(iter(subject.files), "attention")
        raise Refusal(f"vs needs to know what {entry} runs. Type it as in 'vs=[{{{key}:{entry}}}]'.")
    name = entry.lower()
    catalog.require("vs", name, ["none", "all", *groups.names("impl")])
    if name == "all":
        main = [impl.name for impl in groups.options("impl", Impl) if not impl.variant]
        return [plain(name) for name in main if name != subject.name]
    return [] if name == "none" else [plain(name)]


def ablate(subject: Contender) -> tuple[tuple[Contender, ...], Ablation]:
    """The base with each of the subject's stages alone, and with more and more of them, up to the subject itself."""
    if BLOCK in subject.files:
        raise Refusal(f"task=ablate swaps single stages, and block={subject.impl} has none. Use task=bench.")
    base, choices = plain(BASE), {stage: subject.swaps.get(stage, subject.impl) for stage in STAGES}
    if set(choices.values()) == {BASE}:
        raise Refusal(
            f"task=ablate swaps the stages of impl into {BASE}, and here they are all {BASE} already. "
            "Name another, as in impl=cuda or impl=compile."
        )

    def swapped(stages: Sequence[str]) -> Contender:
        params = {stage: subject.params[stage] for stage in stages if stage in subject.params}
        return changed(base, {**{stage: choices[stage] for stage in stages}, "params": params})

    alone = {stage: swapped([stage]) for stage in STAGES}
    cumulative = {stage: swapped(STAGES[: index + 1]) for index, stage in enumerate(STAGES)} | {STAGES[-1]: subject}
    steps = {step.name: step for step in (base, *alone.values(), *cumulative.values())}
    names = ({stage: step.name for stage, step in series.items()} for series in (alone, cumulative))
    return tuple(steps.values()), Ablation(base.name, *names)


def plain(impl: str) -> Contender:
    return Contender(impl, impl)


def changed(base: Contender, changes: Mapping[str, Any]) -> Contender:
    impl, launch, swaps = base.impl, base.launch, dict(base.swaps)
    params = {stage: dict(tunables) for stage, tunables in base.params.items()}
    flat = flatten(changes)
    if BLOCK in flat:  # it takes the place of every stage
        swaps, params = {}, {BLOCK: params[BLOCK]} if BLOCK in params else {}
    elif "impl" in flat:
        params.pop(BLOCK, None)
    for key, value in flat.items():
        match key.split("."):
            case ["impl"]:
                catalog.require(key, impl := value, groups.names("impl"))
            case ["block"]:
                impl = files.locate(key, str(value))
            case ["launch"]:
                catalog.require(key, launch := value, LAUNCHES)
            case [stage] if stage in STAGES:
                swaps[stage] = catalog.kernel(key, value)
            case ["params", stage, name]:
                if stage not in (*STAGES, BLOCK):
                    raise Refusal(f"{key} names no stage. After params comes one of {', '.join(STAGES)}, block.")
                if not isinstance(value, bool | int | float | str):
                    raise Refusal(f"{key}={value} is not a single value. To try several, add -m and type {key}=A,B.")
                params.setdefault(stage, {})[name] = value
            case _:
                raise Refusal(
                    f"vs cannot override {key}. It takes impl, block, launch, params.STAGE.NAME and the stages."
                )
    is_file = isinstance(impl, KernelFile)
    if is_file and swaps:
        raise Refusal(
            f"block={impl} runs every stage, so {next(iter(swaps))} cannot be swapped. Leave one of them out."
        )
    if stray := [stage for stage in params if (stage == BLOCK) != is_file]:
        raise Refusal(
            f"params.{stray[0]} tunes nothing here. Use params.block with block=FILE, and else a stage's name."
        )
    swaps = {stage: swaps[stage] for stage in STAGES if swaps.get(stage, impl) != impl}
    settings = {**swaps, **({} if launch == "auto" else {"launch": launch}), **flatten(params)}
    name = " ".join([f"block={impl}" if is_file else impl, *(f"{key}={value}" for key, value in settings.items())])
    return Contender(name, impl, swaps, launch, params)


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        inner = flatten(value) if isinstance(value, Mapping) else None
        flat |= {str(key): value} if inner is None else {f"{key}.{name}": leaf for name, leaf in inner.items()}
    return flat
