"""Which key chooses each step's kernel, once some pairs of steps are given to users' fusions."""

from collections.abc import Iterable, Mapping
from itertools import combinations

from gpt2block.core.errors import UsageError
from gpt2block.core.family import FUSIONS, STAGES, STEPS, spans_of, stage_of, stages_of


def identifier(key: str) -> str:
    """`layernorm+qkv` as Python's keywords and Hydra's keys must spell it: `layernorm_qkv`."""
    return key.replace("+", "_")


def canonical(name: str) -> str:
    """Undoes `identifier`, also inside a dotted key such as `params.layernorm_qkv.block_m`."""
    keys = {identifier(key): key for key in FUSIONS}
    parts = name.split(".")
    at = 1 if parts[0] == "params" and len(parts) > 1 else 0
    parts[at] = keys.get(parts[at], parts[at])
    return ".".join(parts)


def keys_by_step(chosen: Iterable[str]) -> dict[str, str]:
    """A step belongs to the fusion among `chosen` that holds it, or else to its stage."""
    fused = {step: key for key in chosen for step in FUSIONS.get(key, ())}
    return {step: fused.get(step, stage_of(step)) for step in STEPS}


def keys_in_use(chosen: Iterable[str]) -> tuple[str, ...]:
    """The fusions among `chosen` and the stages that they leave, in the block's order."""
    return tuple(dict.fromkeys(keys_by_step(chosen).values()))


def shared_steps(first: str, second: str) -> list[str]:
    return [step for steps in spans_of(first) for step in steps if any(step in other for other in spans_of(second))]


def require_disjoint(swaps: Mapping[str, object]) -> None:
    for first, second in combinations(swaps, 2):
        if shared := shared_steps(first, second):
            raise UsageError(
                f"{first}={swaps[first]} and {second}={swaps[second]} overlap: both would run {shared[0]}. "
                "Leave one of them out."
            )


def require_tuned(params: Mapping[str, Mapping[str, object]], chosen: Iterable[str]) -> None:
    """Refuses the tunables of a fusion that is not chosen, and those of a stage that fusions have taken over."""
    in_use = keys_in_use(chosen)
    for key in (key for key, tunables in params.items() if tunables and key not in in_use):
        if key in FUSIONS:
            stages = " or ".join(f"params.{stage}" for stage in stages_of(FUSIONS[key]))
            raise UsageError(f"params.{key} tunes your own fusion, and there is none. Add {key}=FILE, or use {stages}.")
        if key in STAGES:
            fusion = next(other for other in in_use if shared_steps(key, other))
            raise UsageError(f"params.{key} tunes nothing here, since {fusion} runs {key}. Use params.{fusion}.NAME.")
