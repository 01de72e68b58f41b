"""The variants of a run: the candidate, the baselines that `vs` names, and the steps of an ablation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpt2block.core import registry
from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.family import BLOCK, FUSIONS, STAGES, SWAPS
from gpt2block.core.fusions import canonical, keys_in_use, require_disjoint, require_tuned, shared_steps
from gpt2block.core.precision import FP8
from gpt2block.core.spec import LAUNCHES, Params
from gpt2block.results.job import Ablation, Device, Variant, numbered
from gpt2block.tasks.common.task import Config, impl_options, value_of
from gpt2block.user_kernels import files
from gpt2block.user_kernels.files import Choice, KernelFile

BASE = "eager"  # what single stages are swapped into, in an ablation or a ladder
OVERRIDES = "impl, block, launch, params.STAGE.NAME, the stages and the fusions"
VS_EXAMPLE = "vs=eager,libs or 'vs=[libs,{attention:eager}]'"


def candidate_of(config: Config, default_impl: str) -> Variant:
    swaps = {key: name for key in (BLOCK, *SWAPS) if (name := value_of(config, key)) is not None}
    changes = {**swaps, "launch": config.launch, "params": config.params}
    return changed(plain(config.impl.name if config.impl else default_impl), changes)


def variants_of(config: Config, device: Device | None, default_baselines: bool = False) -> tuple[Variant, ...]:
    """The candidate and then its baselines, under unique names."""
    impl = config.impl.name if config.impl else registry.default_impl(device.arch if device else None)
    candidate = candidate_of(config, impl)
    require_storage_type(config)
    everyone = [candidate, *(variant for entry in config.vs or () for variant in baselines(entry, candidate))]
    if config.vs is None and default_baselines:
        library = "libs" if device else "hf"
        everyone += [plain(name) for name in dict.fromkeys((impl, library)) if name != candidate.name]
    if is_quantised(config):
        everyone[1:] = map(as_baseline, everyone[1:])
        if config.vs is None and default_baselines and device:  # which is the faster of the two
            everyone.append(unquantised(plain("libs")))
    if config.vs is None and default_baselines and device and page_size_of(config):  # no library here reads pages
        everyone[1:] = (on_dense_cache(each) if each.impl == "libs" else each for each in everyone[1:])
    names = numbered([variant.name for variant in everyone])
    return tuple(replace(variant, name=name) for variant, name in zip(everyone, names, strict=True))


def is_quantised(config: Config) -> bool:
    return config.matmul == FP8.name or bool(config.weights)


def page_size_of(config: Config) -> int:
    """0 for a dense cache. `context=0` takes a workload's pages away with its cache."""
    return config.workload.page_size * (config.context != 0) if config.page_size is None else config.page_size


def on_dense_cache(variant: Variant) -> Variant:
    return replace(variant, name=f"{variant.name} on a dense cache", dense=True)


def require_storage_type(config: Config) -> None:
    """A baseline's own `matmul` can only undo the case's quantising."""
    dtype = config.dtype or config.workload.dtype
    for entry in config.vs or ():
        if isinstance(entry, Mapping) and "matmul" in entry and not (is_quantised(config) and entry["matmul"] == dtype):
            raise UsageError(
                f"vs can override matmul only under matmul=fp8 or weights=int4, and then to dtype: "
                f"'vs=[{{matmul:{dtype}}}]'."
            )


def as_baseline(variant: Variant) -> Variant:
    """In a quantised case."""
    known = registry.IMPLS.get(str(variant.impl))
    return unquantised(variant) if known and not known.quantises and not variant.swaps else variant


def unquantised(variant: Variant) -> Variant:
    return variant if variant.unquantised else replace(variant, name=f"{variant.name} in 16 bits", unquantised=True)


def baselines(entry: Any, candidate: Variant) -> list[Variant]:
    if isinstance(entry, Mapping):
        variant = changed(candidate, {key: value for key, value in entry.items() if key not in ("matmul", "page_size")})
        if entry.get("page_size"):
            raise UsageError("vs can override page_size only to 0, for a dense cache. Sweep others with -m.")
        variant = on_dense_cache(variant) if "page_size" in entry else variant
        return [unquantised(variant) if "matmul" in entry else variant]
    if not isinstance(entry, str):
        raise UsageError(f"vs holds {entry}, which is no name and no set of overrides. Type it as in {VS_EXAMPLE}.")
    if files.is_path(entry):
        key = next(iter(candidate.files), "attention")
        raise UsageError(f"vs needs to know what {entry} runs. Type it as in 'vs=[{{{key}:{entry}}}]'.")
    name = entry.lower()
    require_choice("vs", name, ["none", "all", *impl_options()])
    if name == "all":
        main = sorted(impl.name for impl in impl_options().values() if not impl.variant)
        return [plain(name) for name in main if name != candidate.name]
    return [] if name == "none" else [plain(name)]


def ablate(candidate: Variant) -> tuple[tuple[Variant, ...], Ablation]:
    """The base with each of the candidate's stages alone, and with more and more of them, up to all."""
    if BLOCK in candidate.files:
        raise UsageError(f"task=ablate swaps single stages, and block={candidate.impl} has none. Use task=bench.")
    if fusion := next((key for key in candidate.swaps if key in FUSIONS), None):
        raise UsageError(f"task=ablate swaps single stages, and {fusion} is two. Use task=bench, with vs={BASE}.")
    base = plain(BASE)
    choices = {stage: candidate.swaps.get(stage, candidate.impl) for stage in STAGES}
    if set(choices.values()) == {BASE}:
        raise UsageError(
            f"task=ablate swaps the stages of impl into {BASE}, and here they are all {BASE} already. "
            "Name another, as in impl=cuda or impl=compile."
        )

    def swapped(stages: Sequence[str]) -> Variant:
        params = {stage: candidate.params[stage] for stage in stages if stage in candidate.params}
        return changed(base, {**{stage: choices[stage] for stage in stages}, "params": params})

    alone = {stage: swapped([stage]) for stage in STAGES}
    cumulative = {stage: swapped(STAGES[: index + 1]) for index, stage in enumerate(STAGES)} | {STAGES[-1]: candidate}
    steps = {step.name: step for step in (base, *alone.values(), *cumulative.values())}
    ablation = Ablation(
        base=base.name,
        alone={stage: step.name for stage, step in alone.items()},
        cumulative={stage: step.name for stage, step in cumulative.items()},
    )
    return tuple(steps.values()), ablation


def plain(impl: str) -> Variant:
    return Variant(impl, impl)


def changed(base: Variant, changes: Mapping[str, Any]) -> Variant:
    """`base` with overrides, under a name that says how it differs from its plain `impl`."""
    flat = {canonical(key): value for key, value in flatten(changes).items()}
    fields: dict[str, Any] = {"impl": base.impl, "launch": base.launch}
    swaps, params = inherited(base, flat)
    for key, value in flat.items():
        match key.split("."):
            case ["impl" | "launch"]:
                require_choice(key, value, impl_options() if key == "impl" else LAUNCHES)
                fields[key] = value
            case ["block"]:
                fields["impl"] = files.locate(key, str(value))
            case [_] if key in SWAPS:
                swaps[key] = files.choose(key, value)
            case ["params", stage, name]:
                if stage not in (*SWAPS, BLOCK):
                    raise UsageError(f"{key} names no stage. After params comes one of {', '.join(SWAPS)}, block.")
                if not isinstance(value, bool | int | float | str):
                    raise UsageError(f"{key}={value} is not a single value. To try several, add -m and type {key}=A,B.")
                params.setdefault(stage, {})[name] = value
            case _:
                raise UsageError(f"vs cannot override {key}. It takes {OVERRIDES}.")
    return named(**fields, swaps=swaps, params=params)


def inherited(base: Variant, changes: Collection[str]) -> tuple[dict[str, Choice], dict[str, dict[str, Any]]]:
    """The swaps and tunables of `base` that these keys leave standing.

    A file for the whole block takes the place of every stage, and an impl takes the place of such a file. A stage or a
    fusion takes the place of those that it overlaps.
    """
    given = [key for key in changes if key in SWAPS]
    displaced = {old for old in base.swaps for new in given if old != new and shared_steps(old, new)}
    swaps = {key: choice for key, choice in base.swaps.items() if key not in displaced and BLOCK not in changes}
    kept = {*keys_in_use([*swaps, *given])} - displaced
    if BLOCK in changes:
        kept = {BLOCK}
    elif "impl" not in changes:
        kept.add(BLOCK)
    return swaps, {key: dict(tunables) for key, tunables in base.params.items() if key in kept}


def named(impl: Choice, launch: str, swaps: Mapping[str, Choice], params: Params) -> Variant:
    is_file = isinstance(impl, KernelFile)
    if is_file and swaps:
        stage = next(iter(swaps))
        raise UsageError(f"block={impl} runs every stage, so {stage} cannot be swapped. Leave one of them out.")
    if stray := next((stage for stage in params if (stage == BLOCK) != is_file), None):
        raise UsageError(f"params.{stray} tunes nothing here. Use params.block with block=FILE, else a stage's name.")
    require_disjoint(swaps)
    require_tuned(params, swaps)
    swaps = {key: swaps[key] for key in SWAPS if swaps.get(key, impl) != impl}
    settings = {**swaps, **({} if launch == "auto" else {"launch": launch}), **flatten(params)}
    name = " ".join([f"block={impl}" if is_file else str(impl), *(f"{key}={value}" for key, value in settings.items())])
    return Variant(name, impl, swaps=swaps, launch=launch, params=params)


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        inner = flatten(value) if isinstance(value, Mapping) else None
        flat |= {str(key): value} if inner is None else {f"{key}.{name}": leaf for name, leaf in inner.items()}
    return flat
