"""In a warm worker: serves one request after another, and clears up between them."""

import contextvars
import gc
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gpt2block.models import from_hf
from gpt2block.user_kernels.isolation import Isolation
from gpt2block.worker.kept import Kept
from gpt2block.worker.messages import Idle, Request
from gpt2block.worker.session import serve

MOST_GROWTH = 2 * 2**30  # bytes. Leaks, and libraries that cannot be unloaded, end with their process


def used_on_card() -> int:
    """By every process, and so by a kernel's own cudaMalloc too."""
    if not torch.cuda.is_initialized():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


class Resident:
    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send
        self._kept = Kept()
        self._least: tuple[object, int] | None = None  # the memory in use after the first request with some trials
        self._left_on_card = 0  # in use after the last request
        self._by_others = 0  # how much that has grown between requests
        torch.compiler.disable(lambda: None)  # imports Dynamo, whose changes to `torch` would be blamed on a file

    def serve(self, request: Request) -> Idle | None:
        """None if the request was cut short, which leaves the process in no known state."""
        self._by_others += used_on_card() - self._left_on_card
        isolation = Isolation()
        context = contextvars.copy_context()  # Triton keeps its allocator in one
        if not context.run(serve, request, self._send, self._kept):
            return None
        change = isolation.lasting_change(file for variant in request.job.variants for file in variant.files.values())
        imported = isolation.unload()
        from_hf.compile_once.cache_clear()
        on_gpu = request.job.device is not None
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.default_stream())
        if not self._kept.is_intact():
            change = change or "a kernel wrote outside its tensors"
        self._kept.seal()
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()  # others may use the card meanwhile
        return Idle(tuple(imported), unfit=change or self._growth())

    def _growth(self) -> str | None:
        self._left_on_card = used_on_card()
        on_host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        used = on_host + self._left_on_card - self._by_others
        if self._least is None or self._least[0] != self._kept.key:
            self._least = self._kept.key, used
        growth = used - self._least[1]
        return f"the memory in use has grown by {growth / 10**9:.1f} GB" if growth > MOST_GROWTH else None
