"""The worker's entry point: takes one job from a pipe, reports on it, and exits."""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from gpt2block.worker.messages import Crashed, Doing, Logged, Message

PR_SET_PDEATHSIG = 1
# transformers imports these if they are installed, which takes seconds, and a GPT-2 block uses none of them.
UNUSED = ("accelerate", "deepspeed", "pandas", "scipy", "sklearn", "torchao", "torchaudio", "torchvision")


class Forward(logging.Handler):
    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.levelno, record.getMessage()))


def main(descriptor: str) -> None:
    with serving(descriptor) as (job, send):
        logger = logging.getLogger("gpt2block")
        logger.addHandler(Forward(send))
        logger.setLevel(logging.INFO)
        logger.propagate = False
        import_libraries(send)
        from gpt2block.worker.contest import contest

        contest(job, send)


@contextlib.contextmanager
def serving(descriptor: str) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """The supervisor's request, and how to answer it. Leaving ends the process."""
    if sys.platform == "linux":  # a hung kernel must not outlive a supervisor that was killed
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    pipe = Connection(int(descriptor))
    try:
        yield pipe.recv(), pipe.send
    except Exception:
        pipe.send(Crashed(traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)  # what a kernel wrote with printf
    os._exit(0)  # an orderly shutdown of PyTorch takes a second, and can hang on a broken CUDA context


def import_libraries(send: Callable[[Message], None]) -> None:
    """Imports PyTorch and transformers as quickly as they allow: that is most of a short run."""
    gc.disable()
    import torch  # noqa: F401

    send(Doing("Importing transformers"))
    hidden = [name for name in UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    import transformers.models.gpt2.modeling_gpt2  # noqa: F401

    for name in hidden:
        del sys.modules[name]
    gc.freeze()
    gc.enable()
