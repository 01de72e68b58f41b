"""How far an output may be from the float64 answer."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gpt2block.core.precision import Precision
from gpt2block.results.run import Check


@dataclass(frozen=True)
class Tolerance:
    """In units."""

    rms: float
    element: float | None


ACTIVATIONS = Tolerance(rms=8, element=None)  # outliers break any elementwise test
PROBE = Tolerance(rms=3, element=20)


@dataclass(frozen=True)
class Answer:
    exact: Tensor  # (batch, seq, features)
    unit: Tensor  # (batch, seq)


def rms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32) * tensor.shape[-1] ** -0.5


def finite(value: Tensor | float) -> float | None:
    return float(value) if math.isfinite(value) else None


def answer(exact: Tensor, stock: Tensor, residual: Tensor | None, precision: Precision) -> Answer:
    """`stock` is Hugging Face's result at the precision under test, and `residual` what was added to make `exact`."""
    size = rms(exact) if residual is None else torch.maximum(rms(exact), rms(residual))
    stock_error = rms(stock - exact).nan_to_num(nan=0, posinf=0)  # its overflowing excuses nobody
    return Answer(exact, (stock_error + precision.operand.rounding * size).clamp_min(torch.finfo(torch.float32).tiny))


def compare(got: Tensor, wanted: Answer, allowed: Tolerance, trial: str) -> Check:
    """The check that comes closest to its tolerance, or goes furthest past it."""
    difference = got.reshape(wanted.exact.shape).float() - wanted.exact

    def worst(measure: Literal["rms", "element"], by_token: Tensor, limit: float) -> Check:
        units = (by_token / wanted.unit).nan_to_num(nan=torch.inf, posinf=torch.inf).cpu()
        row, token = divmod(int(units.argmax()), units.shape[1])
        return Check(trial, measure, finite(units[row, token]), limit, f"row {row}, token {token}")

    checks = [worst("rms", rms(difference), allowed.rms)]
    if allowed.element is not None:
        checks.append(worst("element", difference.abs().amax(-1), allowed.element))
    return max(checks, key=lambda check: check.share)


def explain(check: Check) -> str:
    place = f"at {check.where} of the {check.trial}"
    if check.error is None:
        return f"the output is NaN or infinite {place}"
    what = "the rms error" if check.measure == "rms" else "one element's error"
    return f"{what} is {check.error:,.1f} units {place}, and {check.allowance:g} are allowed"
