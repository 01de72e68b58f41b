"""Calls the C functions of a family that has one struct for them all, whose fields are named as their arguments."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from gpt2block.core.family import BLOCK, FUSIONS, STEPS, Family, spans_of
from gpt2block.core.impl import CudaUnit, StageFunction
from gpt2block.core.spec import Spec
from gpt2block.native import abi
from gpt2block.native.library import CFunction, dense, pointers
from gpt2block.native.stages import attention_args, require_lengths

SETTINGS = ("width", "heads", "kv_heads", "head_dim", "inner", "causal", "eps", "rope_scale", "scale")  # of `Spec`
ATTENTION_FIELDS = ("q", "k", "v", "batch", "seq", "keys", "start", "length")
Units = Callable[[str, Spec], list[CudaUnit]]
Tensors = Mapping[str, Tensor | None]


class NamedFunctions:
    """Those of one source. Each is built on its first use."""

    def __init__(self, source: Path, units: Units) -> None:
        self._source = source
        self._units = units
        self._built = functools.cache(lambda unit, name: CFunction([unit], name))

    def functions(self, family: Family) -> dict[str, StageFunction]:
        return {
            signature.function: StageFunction(
                functools.partial(self._stage, key),
                pack=functools.partial(self._pack_stage, key),
                tunables=None,
                takes_spec=True,
                takes_lengths="attention" in spans_of(key)[0],
            )
            for key, signature in family.signatures.items()
            if key != BLOCK
        }

    def block(self, weights: Tensors, spec: Spec) -> tuple[Callable[[Tensor], Tensor], object]:
        """From the block's state dict: the function to call, and what it has made of the weights."""
        family, named = spec.family, {}
        for step in STEPS:
            for name, key in zip(family.weight_names(step), family.parameters[step], strict=True):
                named[f"mlp_{name}" if step == "ln_2" else name] = weights.get(key)
        named = made_dense(named)
        function, packed = self._function(BLOCK, spec), self._pack(BLOCK, named, spec)

        def forward(x: Tensor) -> Tensor:
            x, out = dense(x), x.new_empty(x.shape)
            args = filled({**named, "x": x, "out": out}, spec)
            args.batch, args.seq, args.keys, args.rows = *x.shape[:2], x.shape[1], x.shape[0] * x.shape[1]
            function(args, x.device, packed)
            return out

        return forward, (named, packed)

    def _stage(self, key: str, /, *given: Any, spec: Spec, packed: Tensor | None, **options: Any) -> Any:
        signature, function = spec.family.signature(key), self._function(key, spec)
        values = dict(zip(signature.arguments, given, strict=True))
        heads = [values.pop(name) for name in "qkv" if name in values]
        like = given[0]
        rows = like.shape[0] * like.shape[1] if heads else len(like)
        features = spec.attention_width if key == "attention" else spec.size(signature.result.split()[-1])
        outputs = [like.new_empty(rows, features) for _ in range(1 + signature.returns_residual)]
        tensors = made_dense({name: value for name, value in values.items() if name in signature.tensors})
        args = filled(tensors | dict(zip(("out", "new_residual"), outputs, strict=False)), spec)
        args.rows = rows
        with ExitStack() as stack:
            if heads:
                q, k, v = heads
                lengths = options.get("start"), options.get("length")
                require_lengths(function, self._source, q, k, *lengths)
                own, _ = stack.enter_context(attention_args(q, k, v, values["causal"], values["scale"], *lengths))
                for name in (*ATTENTION_FIELDS, "causal", "scale"):
                    setattr(args, name, getattr(own, name))
            function(args, like.device, packed)
        if signature.returns_residual:
            return tuple(outputs)
        return outputs[0].view(like.shape) if key == "attention" else outputs[0]

    def _pack_stage(self, key: str, /, *weights: Tensor | None, spec: Spec, **_: Any) -> Tensor | None:
        steps = FUSIONS.get(key) or spans_of(key)[0]
        names = [name for step in steps for name in spec.family.weight_names(step)]
        return self._pack(key, made_dense(dict(zip(names, weights, strict=True))), spec)

    def _pack(self, key: str, weights: Tensors, spec: Spec) -> Tensor | None:
        like = next(iter(weights.values()), None)
        return None if like is None else self._function(key, spec).pack(filled(weights, spec), like.device)

    def _function(self, key: str, spec: Spec) -> CFunction:
        return self._built(self._units(key, spec)[0], spec.family.signature(key).function)


def made_dense(tensors: Tensors) -> dict[str, Tensor | None]:
    return {name: None if tensor is None else dense(tensor) for name, tensor in tensors.items()}


def settings_of(spec: Spec) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in SETTINGS}


def filled(tensors: Tensors, spec: Spec) -> abi.Args:
    addresses = dict(zip(tensors, pointers(list(tensors.values())), strict=True))
    return spec.family.c_args(**addresses, **settings_of(spec))
