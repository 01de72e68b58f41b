"""A lap is a number of calls made back to back, each with another copy of the weights."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpt2block.contract import Run, Shape


class CaptureError(RuntimeError):
    """A CUDA graph could not capture the calls. That leaves PyTorch's allocator unfit for further timing."""


class Lap:
    """Plain calls, timed on the host from an idle device to an idle device."""

    def __init__(self, calls: Sequence[Run], value: Tensor, residual: Tensor) -> None:
        """`value` and `residual` are `(batch, seq, features)`. The lap works on its own copies."""
        self._calls, self._shape = calls, Shape(*value.shape[:2])
        self.value = value.flatten(0, 1).clone()
        self._residual = self.value if residual is value else residual.flatten(0, 1).clone()
        self.outputs: list[tuple[Tensor, Tensor]] = []  # of the first and the last call

    def run(self) -> None:
        self.outputs = []
        for index, call in enumerate(self._calls):
            output = call(self.value, self._residual, self._shape)
            if index in (0, len(self._calls) - 1):
                self.outputs.append(output)
            del output  # so that the next call can reuse its memory, as the next layer of a model would

    def measure(self, meanwhile: Callable[[], object]) -> float:
        """Microseconds per call."""
        self.wait()
        start = time.perf_counter()
        self.run()
        self.wait()
        elapsed = time.perf_counter() - start
        meanwhile()
        return elapsed * 1e6 / len(self._calls)

    def poison(self) -> None:
        """After this, right outputs can only come from a later run."""
        for value, _ in self.outputs:
            value.fill_(torch.nan)

    def wait(self) -> None:
        if self.value.is_cuda:
            torch.cuda.synchronize()


class GraphLap(Lap):
    """The same calls replayed from a CUDA graph, and timed on the device."""

    def __init__(self, calls: Sequence[Run], value: Tensor, residual: Tensor) -> None:
        super().__init__(calls, value, residual)
        # A stream per graph: cuBLAS keeps a workspace per stream, and PyTorch may free it along with a graph.
        stream = torch.cuda.Stream()
        self.wait()
        with torch.cuda.stream(stream):  # whatever is set up on first use must not be set up during the capture
            super().run()
        self.wait()
        self.outputs = []
        self._graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(self._graph, stream=stream):
                super().run()
        except RuntimeError as error:
            raise CaptureError(str(error.__context__ or error).strip().partition("\n")[0]) from error
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def run(self) -> None:
        self._graph.replay()

    def measure(self, meanwhile: Callable[[], object]) -> float:
        self.run()  # wakes the card, and keeps it busy while the host queues the replay that counts
        self._start.record()
        self.run()
        self._end.record()
        meanwhile()
        self.wait()
        return float(self._start.elapsed_time(self._end)) * 1e3 / len(self._calls)
