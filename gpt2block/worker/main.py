"""The worker's entry point: serves one request from its supervisor and exits, or as a warm worker waits for more."""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from logging.handlers import QueueHandler
from multiprocessing.connection import Client, Connection
from types import SimpleNamespace
from typing import Any

from gpt2block.core.family import Family
from gpt2block.families import find_family
from gpt2block.native.toolchain import machine_fault
from gpt2block.worker.messages import Progress, Request, Stopped

# transformers imports these if they are installed, which takes seconds, and a block uses none of them.
UNUSED = ("accelerate", "deepspeed", "pandas", "scipy", "sklearn", "torchao", "torchaudio", "torchvision")


def main(address: str, warm_for: str) -> None:
    """A warm worker is given the name of a family, so that it can do its imports before any request comes."""
    supervisor = Client(f"\0{address}", "AF_UNIX")
    logger = logging.getLogger("gpt2block")
    logger.addHandler(QueueHandler(SimpleNamespace(put_nowait=supervisor.send)))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    alarm = 0
    try:
        if warm_for:
            stay(supervisor, find_family(warm_for))
        else:
            request, alarm = receive(supervisor)
            signal.alarm(alarm)  # under a tool, this process may be a daemon's child, out of the supervisor's reach
            import_libraries(request.job.model.family, supervisor.send)
            from gpt2block.worker.session import serve

            serve(request, supervisor.send)
    except Exception as error:
        with contextlib.suppress(OSError):  # the supervisor has gone
            supervisor.send(Stopped(machine_fault(error) or traceback.format_exc()))
    if alarm:  # a tool writes its report in an orderly shutdown
        return
    flush()
    os._exit(0)  # an orderly shutdown of PyTorch takes a second, and can hang on a broken CUDA context


def stay(supervisor: Connection, family: Family) -> None:
    import_libraries(family, supervisor.send)
    from gpt2block.worker.resident import Resident

    resident = Resident(supervisor.send)
    while idle := resident.serve(receive(supervisor)[0]):
        flush()
        supervisor.send(idle)


def receive(supervisor: Connection) -> tuple[Request, int]:
    """With the seconds after which this process should end itself, or 0."""
    request, alarm = supervisor.recv()
    if card := request.job.device:  # the only one that this process is shown
        request.job = replace(request.job, device=replace(card, ordinal=0))
    return request, alarm


def flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)  # what a kernel wrote with printf


def import_libraries(family: Family, send: Callable[[Any], None]) -> None:
    """Imports PyTorch and transformers as quickly as they allow: that is most of a short run."""
    gc.disable()
    import torch  # noqa: F401

    send(Progress("Importing transformers"))
    hidden = [name for name in UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    family.hf_classes(family.model_types[0])
    for name in hidden:
        del sys.modules[name]
    gc.freeze()
    gc.enable()
