"""In the worker, once PyTorch is imported: opens the device, serves the request, and words what goes wrong."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.native import nvcc, toolchain
from gpt2block.results.job import Device, Variant
from gpt2block.results.result import Machine
from gpt2block.results.run import Run
from gpt2block.timing.timers import CaptureError
from gpt2block.user_kernels.files import explain
from gpt2block.worker import devices
from gpt2block.worker.kept import Kept
from gpt2block.worker.messages import Building, Progress, Request, Session, Stopped


def serve(request: Request, send: Callable[[Any], None], kept: Kept | None = None) -> bool:
    """Tells whether it finished.

    A failure is sent while its traceback still holds the graphs, since freeing broken ones can abort.
    """
    listening = nvcc.on_build.set(lambda text: send(Building(text)))
    card = request.job.device
    try:
        send(Progress("Opening the device"))
        device = open_device(card)
        session = Session(request, send, device, devices.clock_reader(card) if card else lambda: None, kept=kept)
        send(machine(card))
        with torch.no_grad():
            request.serve(session)
    except CaptureError as error:
        send(Stopped(str(error), uncapturable=True))
    except Exception as error:
        send(Stopped(reason_for(error, request.job.variants), bad_input=isinstance(error, UsageError)))
    else:
        send(Stopped())
        return True
    finally:
        nvcc.on_build.reset(listening)
    return False


def outcome(variant: Variant, verify: Callable[[Variant], Run], session: Session) -> Run:
    """Makes an exception that variant's verdict, as long as this process can go on with the others."""
    try:
        return verify(variant)
    except Unsupported as error:
        return Run(variant.name, "unsupported", str(error))
    except Exception as error:
        if isinstance(error, UsageError) and session.owner is None:  # the job's fault, not a variant's
            raise
        if session.device.type == "cuda" and not context_survives():
            session.announce(f"Verifying {variant.name}", variant.name)
            raise
        return Run(variant.name, "error", reason_for(error, [variant]))


def reason_for(error: Exception, variants: Iterable[Variant]) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return f"{'. '.join(str(error).split('. ')[:2])}. Lower batch= or seq=, or name fewer baselines."
    files = [file for variant in variants for file in variant.files.values()]
    return toolchain.machine_fault(error) or explain(error, files)


def context_survives() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def open_device(device: Device | None) -> torch.device:
    if device is None:
        return torch.device("cpu")
    if device.ordinal >= torch.cuda.device_count() or not torch.cuda.is_available():
        built = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        raise UsageError(
            f"PyTorch {torch.__version__}, {built}, cannot use the {device.name}, whose driver supports CUDA "
            f"{toolchain.driver_release()}. Update the driver, install a PyTorch that suits it, or run with gpu=cpu."
        )
    torch.cuda.set_device(device.ordinal)
    torch.cuda.synchronize()
    return torch.device("cuda", device.ordinal)


def machine(device: Device | None) -> Machine:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    for name in ("triton", "gpt2block"):
        if found := next(iter(importlib.metadata.distributions(name=name)), None):
            versions[name] = found.version
    if device is None:
        threads = torch.get_num_threads()
        return Machine(f"CPU ({platform.machine()}, {threads} {'thread' if threads == 1 else 'threads'})", versions)
    versions |= {"cuda": str(torch.version.cuda), "driver": devices.driver_version()}
    return Machine(torch.cuda.get_device_name(), versions)
