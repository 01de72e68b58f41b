"""Measures the fused operators on this machine's card in bf16, beside native PyTorch and `torch.compile`.

    python -m benchmarks.operators > operators.csv
    python -m benchmarks.operators --model HuggingFaceTB/SmolLM2-135M-Instruct > model.csv

Each time is that of a CUDA graph. `share` counts every input and result once, against BANDWIDTH, so it means something
only for sizes past L2. With --model, it times that model's body on a prompt, with one native operator after another
replaced by CUDA's. A wrong result ends the run.
"""

import argparse
import copy
import csv
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpt2block.ops  # noqa: F401
from benchmarks.generate import load
from benchmarks.masked import require_right
from gpt2block.models.whole_model import HFModel, converted
from gpt2block.timing.timers import SPANS, GraphTimer, HostTimer, interleave
from gpt2block.verify import tolerance

Operators = Mapping[str, Callable[..., Any]]

BANDWIDTH = 3.0e12  # bytes a second: what a copy reaches on an H100 SXM
ROWS = 16, 1024, 16384
CALLS = 8  # in a graph
PROMPT = 1024


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def rope(q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, scale: float = 1) -> tuple[Tensor, ...]:
    """As Hugging Face spells it."""
    angles = (positions[..., None, None] * inv_freq).tile(2)
    cos, sin = ((scale * part).to(q.dtype) for part in (angles.cos(), angles.sin()))
    half = len(inv_freq)
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def masked_softmax(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (scores * scale).masked_fill(~mask, -torch.inf).softmax(-1)


NATIVE: Operators = {function.__name__: function for function in (add_rms_norm, rope, swiglu, masked_softmax)}


def ours(impl: str) -> Operators:
    return {name: getattr(torch.ops.gpt2block, f"{impl}_{name}") for name in NATIVE}


def cases(rows: int, device: str) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """Each operator's name, size and arguments, for Llama-3-8B's block."""
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    yield "add_rms_norm", f"{rows} × 4096", (normal(rows, 4096), normal(rows, 4096), normal(4096), 1e-5)
    inv_freq = 500_000 ** -(torch.arange(64, device=device) / 64)
    positions = torch.arange(rows, dtype=torch.int32, device=device)
    yield "rope", f"{rows} × (32 + 8) × 128", (normal(rows, 32, 128), normal(rows, 8, 128), positions, inv_freq)
    yield "swiglu", f"{rows} × 14336", (normal(rows, 14336), normal(rows, 14336))
    mask = torch.arange(1024, device=device) > 100
    yield "masked_softmax", f"8 × {rows} × 1024", (normal(1, 8, rows, 1024), mask, 0.5)


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def medians(calls: Mapping[str, Callable[[], Any]], count: int, device: torch.device) -> dict[str, float]:
    def timer(call: Callable[[], Any]) -> HostTimer:
        def run() -> None:
            for _ in range(count):
                call()

        return (GraphTimer if device.type == "cuda" else HostTimer)(run, count, device)

    timers = {name: timer(call) for name, call in calls.items()}
    interleave(list(timers.items()), SPANS, lambda name: None)
    return {name: each.median_us for name, each in timers.items()}


def sweep_arguments(description: str) -> tuple[Tensor, str | None]:
    """For a script that takes `--sweep`: a bf16 tensor on the card, and the file to draw into."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", metavar="PLOT", help="the PNG file to write")
    plot = parser.parse_args().sweep
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    return torch.empty(0, dtype=torch.bfloat16, device="cuda"), plot


def measure_operator(name: str, args: tuple[Any, ...], contenders: Operators) -> Iterator[tuple[str, ...]]:
    """A contender, its microseconds and its share of the bandwidth."""
    wide = (arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args)
    exact, stock = as_tuple(NATIVE[name](*wide)), as_tuple(NATIVE[name](*args))
    for contender, function in contenders.items():
        for results in zip(as_tuple(function(*args)), exact, stock, strict=True):
            got, wanted, rounded = (result.flatten(0, -2)[-PROMPT:] for result in results)
            require_right(f"{contender}'s {name}", got, wanted, rounded, tolerance.PROBE)
    moved = sum(tensor.nbytes for tensor in (*args, *stock) if torch.is_tensor(tensor))
    calls = {contender: functools.partial(function, *args) for contender, function in contenders.items()}
    for contender, micros in medians(calls, CALLS, args[0].device).items():
        yield contender, f"{micros:.2f}", f"{moved / (micros * 1e-6) / BANDWIDTH:.3f}"


def operator_rows() -> Iterator[tuple[str, ...]]:
    yield "operator", "size", "contender", "us", "share"
    for name, size, args in sorted((case for rows in ROWS for case in cases(rows, "cuda")), key=lambda case: case[0]):
        contenders = {"native": NATIVE[name], "compile": torch.compile(NATIVE[name], dynamic=False)}
        contenders |= {impl: ours(impl)[name] for impl in ("triton", "cuda")}
        yield from ((name, size, *row) for row in measure_operator(name, args, contenders))


def forward(body: HFModel, ids: Tensor, operators: Operators, flash: bool) -> Tensor:
    """A Llama model's last hidden state. Unless `flash`, attention makes its scores in memory, for a softmax."""
    positions = torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device).expand(ids.shape).contiguous()
    mask = positions[0] <= positions[0, :, None]
    norms = [*(layer.input_layernorm for layer in body.layers[1:]), body.norm]
    x, eps, rotary = body.embed_tokens(ids), body.norm.variance_epsilon, body.rotary_emb
    normal = body.layers[0].input_layernorm(x)
    for layer, next_norm in zip(body.layers, norms, strict=True):
        attn, mlp = layer.self_attn, layer.mlp
        q, k, v = (each(normal).unflatten(-1, (-1, attn.head_dim)) for each in (attn.q_proj, attn.k_proj, attn.v_proj))
        q, k = operators["rope"](q, k, positions, rotary.inv_freq, rotary.attention_scaling)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        if flash:
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            k, v = (each.repeat_interleave(attn.num_key_value_groups, 1) for each in (k, v))
            heads = operators["masked_softmax"](q @ k.mT, mask, attn.scaling) @ v
        update = attn.o_proj(heads.transpose(1, 2).flatten(2))
        normal, x = operators["add_rms_norm"](update, x, layer.post_attention_layernorm.weight, eps)
        update = mlp.down_proj(operators["swiglu"](mlp.gate_proj(normal), mlp.up_proj(normal)))
        normal, x = operators["add_rms_norm"](update, x, next_norm.weight, eps)
    return normal


def model_rows(model: HFModel, replacements: Operators) -> Iterator[tuple[str, ...]]:
    if model.config.model_type != "llama":
        sys.exit(f"--model takes a llama model, and this is a {model.config.model_type}.")
    body = model.model
    ids = torch.randint(model.config.vocab_size, (1, PROMPT), device=model.device)
    variants: dict[str, tuple[list[str], bool]] = {"Native": ([], True)}
    variants |= {f"With `{name}`": ([name], True) for name in NATIVE if name != "masked_softmax"}
    variants["With all three"] = list(NATIVE), True
    variants["Native, with the scores in memory"] = [], False
    variants["The same with `masked_softmax`"] = ["masked_softmax"], False
    calls: dict[str, Callable[[], Tensor]] = {
        label: functools.partial(forward, body, ids, {**NATIVE, **{name: replacements[name] for name in names}}, flash)
        for label, (names, flash) in variants.items()
    }
    exact = converted(copy.deepcopy(body), torch.float32)(ids)[0][0]
    stock = body(ids)[0][0]
    for label, call in calls.items():
        require_right(f"forward pass ({label})", call()[0], exact, stock, tolerance.ACTIVATIONS)
    yield "forward", "us"
    yield from ((label, f"{micros:.1f}") for label, micros in medians(calls, 1, model.device).items())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a Llama model's name on the hub, or its folder")
    name = parser.parse_args().model
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    csv.writer(sys.stdout).writerows(model_rows(load(name), ours("cuda")) if name else operator_rows())


if __name__ == "__main__":
    main()
