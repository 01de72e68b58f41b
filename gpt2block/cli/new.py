"""task=new: writes a kernel to start from, and prints the command that runs it."""

import os
import shlex
from importlib import resources
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpt2block import cards, catalog, starters
from gpt2block.cli.schema import Config
from gpt2block.contract import STAGES
from gpt2block.job import Refusal
from gpt2block.own.files import BLOCK

SOLVE, LADDER = "solve", "ladder"
CHOICES = (*STAGES, BLOCK, SOLVE)
INTERPRETED = "width=128 seq=33"  # small enough for Triton's interpreter


def run(config: Config, program: str, out: Console, err: Console) -> int:
    if (stage := config.stage) is None:
        raise Refusal(f"task=new needs stage=, as in stage=attention lang=triton. Choose from {', '.join(CHOICES)}.")
    catalog.require("stage", stage, CHOICES)
    rung = rung_of(config, stage)
    lang = config.lang or ("cuda" if rung else "triton")
    catalog.require("lang", lang, starters.SOURCES)
    if rung and lang != "cuda":
        raise Refusal(f"The ladder's kernels are CUDA, not {lang}. Leave lang= out.")
    name = Path("solution" if stage == SOLVE else stage).with_suffix(Path(starters.SOURCES[lang]).suffix)
    file = Path(os.path.expanduser(config.out or ".")) / name  # noqa: PTH111 (Path's raises for an unknown user)
    write(file, text_of(stage, lang, rung))
    for line in (f"Wrote {file}", *advice(stage, lang, file, program)):
        out.print(Text(line), soft_wrap=True)
    return 0


def rung_of(config: Config, stage: str) -> str | None:
    """The rung of the ladder to copy, if the stage names one."""
    given = {key: str(name) for key in (*STAGES, BLOCK) if (name := getattr(config, key))}
    for key, name in given.items():
        if key != stage or not name.startswith(f"{LADDER}."):
            raise Refusal(
                f"task=new cannot start from {key}={name}. Leave it out, or copy a rung of the ladder, "
                f"as in stage=qkv qkv={LADDER}.RUNG."
            )
    return given[stage].partition(".")[2] if given else None


def text_of(stage: str, lang: str, rung: str | None) -> str:
    if rung:
        return str(catalog.load(LADDER).starter(rung, stage))
    if stage == SOLVE:
        return (resources.files("gpt2block") / "leetgpu/starters" / starters.SOURCES[lang]).read_text(encoding="utf-8")
    return starters.starter(stage, lang)


def write(file: Path, text: str) -> None:
    if os.path.lexists(file):
        raise Refusal(f"{file} exists, and task=new never overwrites. Name another folder in out=, or remove the file.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise Refusal(f"{file} cannot be written ({error.strerror}). Name another folder in out=.") from error


def advice(stage: str, lang: str, file: Path, program: str) -> tuple[str, str]:
    """A command that works on this machine."""
    if stage == SOLVE:
        return "Judge it with:", f"  {program} task=judge solution={shlex.quote(str(file))}"
    command = f"  {program} {stage}={shlex.quote(str(file))}"
    if lang == "torch" or cards.visible():
        return "Verify and time it with:", command
    if lang == "cuda":
        return "There is no GPU here to run it on. Compile it with:", f"{command} task=build gpu=h100"
    return "There is no GPU here. Verify it in Triton's interpreter with:", f"{command} task=verify {INTERPRETED}"
