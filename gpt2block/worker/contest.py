"""A job from start to end: load, verify each contender, race those that passed."""

import importlib.metadata
import platform
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

from gpt2block import cards
from gpt2block.contract import Unsupported
from gpt2block.job import Contender, Job, Refusal
from gpt2block.native.nvcc import BuildError
from gpt2block.own.errors import traced
from gpt2block.own.files import KernelFile, shortened
from gpt2block.result import Machine, Run
from gpt2block.timing.laps import CaptureError
from gpt2block.timing.race import Race
from gpt2block.verdict.bench import Announce
from gpt2block.verdict.judge import Judge
from gpt2block.verdict.trials import prepare
from gpt2block.worker.messages import Crashed, Doing, Finished, Message, Refused, Settled, Started, Uncapturable

FRAMES_SHOWN = 4


def contest(job: Job, send: Callable[[Message], None]) -> None:
    """A failure is sent while its traceback still holds the graphs, since freeing broken ones can abort."""
    try:
        with torch.no_grad():
            compete(job, send)
    except Refusal as error:
        send(Refused(str(error)))
    except CaptureError as error:
        send(Uncapturable(str(error)))
    except Exception as error:
        send(Crashed(describe(error, [file for entered in job.contenders for file in entered.files.values()])))
    else:
        send(Finished())


def compete(job: Job, send: Callable[[Message], None]) -> None:
    def announce(text: str, contender: Contender | None) -> None:
        send(Doing(text, contender.name if contender else None))

    announce("Opening the device", None)
    device = open_device(job)
    if job.all_layers:
        return verify_all_layers(job, device, send, announce)
    announce(f"Loading {job.model.name}" if job.model.folder else "Making random weights", None)
    trials = prepare(job, device)
    send(Started(machine(job), trials.input))
    announce("Computing the float64 reference", None)
    judge = Judge(job, trials, announce)

    passed = {}
    for contender in job.contenders:
        run = verify(contender, judge.verdict, job, announce)
        if run.verdict == "pass" and job.timed:
            passed[run.name] = run
        else:
            send(Settled(run))
    if passed:
        racing = [contender for contender in job.contenders if contender.name in passed]
        for run in Race(job, trials, announce).run(racing, passed).values():
            send(Settled(run))


def verify_all_layers(job: Job, device: torch.device, send: Callable[[Message], None], announce: Announce) -> None:
    from gpt2block.whole.check import check_model  # imports more of transformers than a block needs

    def verdict(contender: Contender) -> Run:
        return check_model(job.model, contender, job.case, torch.Generator(device).manual_seed(job.seed), announce)

    send(Started(machine(job), "text"))
    for contender in job.contenders:
        send(Settled(verify(contender, verdict, job, announce)))


def verify(contender: Contender, verdict: Callable[[Contender], Run], job: Job, announce: Announce) -> Run:
    try:
        return verdict(contender)
    except Refusal:
        raise
    except Unsupported as error:
        return Run(contender.name, "unsupported", str(error))
    except Exception as error:
        if job.card and not context_survives():
            announce(f"Verifying {contender.name}", contender)
            raise
        return Run(contender.name, "error", describe(error, list(contender.files.values())))


def context_survives() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def describe(error: Exception, files: Sequence[KernelFile] = ()) -> str:
    """Our own errors explain themselves. Any other needs its type and its place."""
    text = shortened(str(error).strip(), files)
    if isinstance(error, torch.OutOfMemoryError):
        return f"{'. '.join(text.split('. ')[:2])}. Lower batch= or seq=, or race fewer contenders."
    if in_file := traced(error, files):
        return shortened(in_file, files)
    if isinstance(error, BuildError) or type(error) is ValueError:
        return text
    frames = traceback.extract_tb(error.__traceback__)[-FRAMES_SHOWN:]
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {places}: {text}"


def open_device(job: Job) -> torch.device:
    if job.card is None:
        return torch.device("cpu")
    if job.card.ordinal >= torch.cuda.device_count() or not torch.cuda.is_available():
        raise Refusal(
            f"There is an {job.card.name}, but PyTorch {torch.__version__} cannot use it. "
            "Install a CUDA build of PyTorch that suits the driver, or run with gpu=cpu."
        )
    torch.cuda.set_device(job.card.ordinal)
    torch.cuda.synchronize()
    return torch.device("cuda", job.card.ordinal)


def machine(job: Job) -> Machine:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        **{found.name: found.version for name in ("triton", "gpt2block") for found in installed(name)},
    }
    if job.card is None:
        threads = torch.get_num_threads()
        return Machine(f"CPU ({platform.machine()}, {threads} thread{'s' * (threads != 1)})", versions)
    versions |= {"cuda": str(torch.version.cuda), "driver": cards.driver_version()}
    return Machine(torch.cuda.get_device_name(), versions)


def installed(name: str) -> list[importlib.metadata.Distribution]:
    return list(importlib.metadata.distributions(name=name))[:1]
