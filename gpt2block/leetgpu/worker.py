"""The process in which entries run. It takes a hearing from a pipe, reports on it, and exits."""

import ctypes
import os
import signal
import sys
from multiprocessing.connection import Connection

from gpt2block.job import Refusal
from gpt2block.leetgpu.hearing import Hearing
from gpt2block.worker.main import PR_SET_PDEATHSIG, import_libraries
from gpt2block.worker.messages import Crashed, Finished, Refused


def main(descriptor: int) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung entry must not outlive a supervisor that was killed
    pipe = Connection(descriptor)
    hearing: Hearing = pipe.recv()
    import_libraries(lambda message: None)
    from gpt2block.leetgpu.court import Court
    from gpt2block.worker.contest import describe

    try:
        Court(hearing, pipe.send).sit()
    except Refusal as error:
        pipe.send(Refused(str(error)))
    except Exception as error:
        pipe.send(Crashed(describe(error)))
    else:
        pipe.send(Finished())
    sys.stdout.flush()
    sys.stderr.flush()
    libc.fflush(None)  # what an entry wrote with printf
    os._exit(0)  # an orderly shutdown can hang on a broken CUDA context
