"""task=judge: from its keys to an exit status."""

import functools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from gpt2block.cli import folders, hardware, kernels, margins, reporting
from gpt2block.cli.execute import Outcome, holding, published
from gpt2block.cli.main import show_faults_and_files
from gpt2block.cli.progress import progress
from gpt2block.cli.resolve import profile_of
from gpt2block.cli.schema import Config
from gpt2block.cli.unread import unread
from gpt2block.job import Architecture, Card, Case, Contender, Job, Model, Refusal
from gpt2block.leetgpu import challenge, entries, export
from gpt2block.leetgpu.hearing import Entry, Hearing
from gpt2block.leetgpu.profile import profile
from gpt2block.leetgpu.supervise import Supervisor
from gpt2block.native.nvcc import BuildError

log = logging.getLogger(__name__)

KEYS = ("solution", "vs", "arch", "seeds", "profile", "out")
OURS, PLAIN = "gpt2block", "plain PyTorch"
PLAIN_FILE = Path(entries.__file__).with_name("starters") / "torch.py"


def run(config: Config, program: str, out: Console, err: Console) -> int:
    files = files_of(config, program)
    card = hardware.choose_card(config.gpu, program)
    profiler = profile_of(config, (), on_gpu=card is not None)
    with tempfile.TemporaryDirectory() as scratch, folders.claimed(config.out, 1, False) as (folder,):
        with progress(err):
            entered = line_up(files, config, card, Path(scratch))
            contenders = tuple(Contender(entry.name, entry.language) for entry in entered)
            case = Case(1, challenge.TIMED.tokens, False, "fp32", "fp32")
            model = Model("random", Architecture())
            job = Job(contenders, case, model, card, None, True, config.seed, config.timeout, profiler)
            hearing = Hearing(job, entered, challenge.CASES + challenge.EXTRAS, challenge.TIMED, config.seeds or 1)
            with holding(card):
                outcome = published(Supervisor(hearing).run(), folder, functools.partial(profile, hearing))
        show(hearing, outcome, out, err)
        if profiler != "none":
            reporting.write([folder], folder, out)
    return outcome.exit_status


def files_of(config: Config, program: str) -> list[tuple[str, Path]]:
    """The user's entries with the keys that named them, the subject first."""
    if ignored := unread(config, KEYS):
        raise Refusal(f"task=judge keeps to the challenge's rules, and has no use for {ignored[0]}. Leave it out.")
    if not config.solution:
        raise Refusal(f"task=judge needs solution=FILE. To get a file to start from: {program} task=new stage=solve")
    if config.seeds is not None and config.seeds < 1:
        raise Refusal(f"seeds={config.seeds} is out of range. Give how many to try, as in seeds=100.")
    others = [("vs", Path(str(file)).expanduser()) for file in config.vs or () if file != "none"]
    return [("solution", Path(config.solution).expanduser()), *others]


def line_up(files: Sequence[tuple[str, Path]], config: Config, card: Card | None, scratch: Path) -> tuple[Entry, ...]:
    languages = [entries.language_of(key, file) for key, file in files]
    if not card and "cuda" in languages:
        key, file = files[languages.index("cuda")]
        raise Refusal(f"{key}={file} needs an NVIDIA GPU, and this run is on the CPU, which takes only .py entries.")
    if not card and config.arch:
        raise Refusal(f"arch={config.arch} is for nvcc, and this run is on the CPU. Leave it out.")
    target = entries.target_of(config.arch, card) if card else None
    names = names_of([file for _, file in files])
    try:
        entered = [
            entries.enter(n, file, kind, target) for n, (_, file), kind in zip(names, files, languages, strict=True)
        ]
    except BuildError as error:
        raise Refusal(str(error)) from error
    alone = "none" in (config.vs or ()) or (not card and languages[0] == "triton")  # the interpreter is not timed
    return tuple(entered) if alone else (*entered, ours(target, scratch))


def names_of(files: Sequence[Path]) -> list[str]:
    """Unique, and never a whole path."""
    bare = [file.name for file in files]
    names = [f"{file.absolute().parent.name}/{file.name}" if bare.count(file.name) > 1 else file.name for file in files]
    return [name if (n := names[: i + 1].count(name)) == 1 else f"{name} #{n}" for i, name in enumerate(names)]


def ours(target: str | None, scratch: Path) -> Entry:
    if target is None:
        return entries.enter(PLAIN, PLAIN_FILE, "torch", None)
    cuda, triton = export.write(scratch)
    try:
        return entries.enter(OURS, cuda, "cuda", target)
    except BuildError as error:
        log.warning("Our CUDA entry cannot be built here, so our Triton entry takes its place. %s", error)
        return entries.enter(f"{OURS} in Triton", triton, "triton", None)


def show(hearing: Hearing, outcome: Outcome, out: Console, err: Console) -> None:
    assert outcome.result
    out.print(margins.render(hearing, outcome.result))
    if any(run.timeline or run.counters for run in outcome.result.runs):
        out.print(kernels.render(outcome.result))
    show_faults_and_files(outcome, out, err)
