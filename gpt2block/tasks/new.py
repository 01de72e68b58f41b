"""task=new: writes a kernel to start from, and prints the command that runs it."""

import contextlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from gpt2block.core import registry
from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.family import BLOCK, FUSIONS, SWAPS, Family
from gpt2block.core.fusions import canonical, identifier
from gpt2block.families import gpt2
from gpt2block.report.terminal.console import Terminal
from gpt2block.results import folders
from gpt2block.results.result import CORRECT
from gpt2block.tasks.common.jobs import model_of
from gpt2block.tasks.common.task import Config, Outcome, Task, key, program, value_of
from gpt2block.tasks.common.variants import page_size_of
from gpt2block.tasks.leetgpu.challenge import STARTERS
from gpt2block.user_kernels import starters
from gpt2block.user_kernels.starters import SOLVE, SOURCES
from gpt2block.worker import devices

CHOICES = (*SWAPS, BLOCK, SOLVE)
INTERPRETED = "width=128 seq=33"  # small enough for Triton's interpreter
INTERPRETED_DECODE = "width=128 batch=2 seq=1 context=33"


@dataclass
class NewConfig(Config):
    stage: str | None = key(None, "a stage, a fusion, block, or solve for an entry to LeetGPU", "name")
    lang: str | None = key(None, "triton, cuda or torch", "name")


def starter_of(config: NewConfig, family: Family) -> tuple[str, str, str]:
    """Its stage, its language and its text."""
    if config.stage is None:
        raise UsageError(f"task=new needs stage=, as in stage=attention lang=triton. Choose from {', '.join(CHOICES)}.")
    stage = canonical(config.stage)
    require_choice("stage", stage, CHOICES)
    if family is not gpt2.FAMILY and (stage == SOLVE or any(value_of(config, name) for name in SWAPS)):
        raise UsageError(f"The ladder and LeetGPU's challenge have no {family.name} blocks. Start from a plain stage=.")
    given = {name: str(choice) for name in (*SWAPS, BLOCK) if (choice := value_of(config, name))}
    for name, choice in given.items():
        if name != stage or name in FUSIONS or choice.partition(".")[0] not in registry.GROUPS:
            raise UsageError(
                f"task=new cannot start from {name}={choice}. Leave it out, or copy a rung of the ladder, "
                "as in stage=qkv qkv=ladder.RUNG."
            )
    lang = config.lang or ("cuda" if given else "triton")
    require_choice("lang", lang, SOURCES)
    if given:
        if lang != "cuda":
            raise UsageError(f"The ladder's kernels are CUDA, not {lang}. Leave lang= out.")
        group, _, member = given[stage].partition(".")
        return stage, lang, registry.group(group).starter(member, stage)
    if stage == SOLVE and (entry := STARTERS / SOURCES[lang]).exists():
        return stage, lang, entry.read_text(encoding="utf-8")
    if stage == "attention" and page_size_of(config):
        return stage, lang, starters.paged_starter(lang, family.name)
    return stage, lang, starters.starter(stage, lang, family.name)


def run(config: NewConfig, folder: Path, terminal: Terminal) -> Outcome:
    model = model_of(config, needs_weights=False)
    stage, lang, text = starter_of(config, model.family)
    file = folder / f"{'solution' if stage == SOLVE else identifier(stage)}{Path(SOURCES[lang]).suffix}"
    if os.path.lexists(file):
        raise UsageError(
            f"{file} exists, and task=new never overwrites. Name another folder in out=, or remove the file."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            with contextlib.suppress(OSError):
                file.unlink()  # or a part of it would stand in the next try's way
        raise folders.unwritable(file, error) from error
    terminal.wrote(file)
    terminal.line(advice(stage, lang, file, config, model.architecture.model_type))
    return Outcome(CORRECT)


def advice(stage: str, lang: str, file: Path, config: NewConfig, model_type: str) -> str:
    """With a command that works on this machine."""
    if stage == SOLVE:
        return f"Judge it with:\n  {program()} task=judge solution={shlex.quote(str(file))}"
    command = f"\n  {program()} {stage}={shlex.quote(str(file))}"
    if model_type != config.workload.family:
        command += f" family={model_type}"
    if named := config.workload.family != gpt2.FAMILY.name:
        command += f" workload={config.workload.name}"
    paged = stage == "attention" and config.page_size
    if paged:
        command += f" page_size={config.page_size}"
    has_gpu = bool(devices.visible())
    if lang == "triton" and not has_gpu:
        sizes = INTERPRETED_DECODE if paged or (named and config.workload.context) else INTERPRETED
        sizes += " inner=256" if named else ""
        return f"There is no GPU here. Verify it in Triton's interpreter with:{command} task=verify {sizes}"
    if paged and not (named and config.workload.context):
        command += " seq=1 context=255"
    if lang == "torch" or has_gpu:
        return f"Verify and time it with:{command}"
    return f"There is no GPU here to run it on. Compile it with:{command} task=build gpu=h100"


TASK = Task(
    summary="write a kernel to start from",
    config=NewConfig,
    run=run,
    folder=lambda out, jobs, sweep: contextlib.nullcontext([Path(os.path.expanduser(out or "."))]),  # noqa: PTH111
    takes=("page_size",),
    examples={"task=new stage=attention lang=triton out=mine": "a kernel of your own to start from"},
)
