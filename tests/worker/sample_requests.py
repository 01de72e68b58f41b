"""Requests that a worker can unpickle, since it imports them by this module's name."""

import logging
import os
import time
from dataclasses import dataclass

from gpt2block.native import nvcc
from gpt2block.worker.messages import Request

PAUSE_SECONDS = 3


@dataclass
class Greeting(Request):
    def serve(self, session):
        print("hello from the worker")
        session.report(os.environ.get("GREETING"))


@dataclass
class Pausing(Request):
    """Its finding is "done", or why its one step was stopped."""

    builds: bool

    def serve(self, session):
        session.announce("Verifying eager", "eager")
        tell = nvcc.on_build.get() if self.builds else logging.getLogger("gpt2block.kernels").info
        tell("Building gemm.cu with nvcc")
        time.sleep(PAUSE_SECONDS)
        session.report("done")

    def record_crash(self, step, stopped):
        self.record(stopped.reason)
        return False


@dataclass
class Raising(Request):
    error: Exception

    def serve(self, session):
        session.announce("Loading the weights")
        raise self.error
