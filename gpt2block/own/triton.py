"""Sends a user's `kernel[grid](...)` to Triton's interpreter on a CPU, and to its compiler for `task=build`."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from triton.runtime import Autotuner, JITFunction

from gpt2block.contract import Unsupported
from gpt2block.impls.triton.launch import launch


@contextlib.contextmanager
def redirected(device: torch.device) -> Iterator[None]:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        types = {getattr(value, "dtype", None) for value in (*args, *keywords.values())}
        if device.type == "cpu" and torch.bfloat16 in types:
            raise Unsupported("On a CPU, Triton's interpreter cannot compute in dtype=bf16. Use dtype=fp32 or fp16.")
        launch(kernel, grid, device, *args, **keywords)

    def run_untuned(tuner: Any, /, *args: Any, **keywords: Any) -> None:
        """Tuning needs a card. The interpreter runs the first configuration, and the compiler gets them all."""
        for config in tuner.configs[:1] if device.type == "cpu" else tuner.configs:
            tuner.fn.run(*args, **keywords, **config.all_kwargs())

    with mock.patch.object(JITFunction, "run", run), mock.patch.object(Autotuner, "run", run_untuned):
        yield
