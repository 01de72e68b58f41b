"""The block as a PyTorch module."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from gpt2block import catalog, ranges
from gpt2block.bounds import check
from gpt2block.contract import (
    LAUNCHES,
    MATMULS,
    STAGES,
    Bounds,
    Shape,
    Spec,
    Unsupported,
    Weights,
    default_impl,
    dtype_name,
)
from gpt2block.own.files import KernelFile
from gpt2block.plan import plan, ran_by
from gpt2block.steps import takes_bounds

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")  # one formula
CHILDREN = ("ln_1", "attn", "ln_2", "mlp")


def from_hf(
    block: nn.Module,
    impl: str | None = None,
    *,
    causal: bool = True,
    matmul: str | None = None,
    launch: str = "auto",
    params: Mapping[str, Mapping[str, Any]] | None = None,
    **stages: str | None,
) -> "Block":
    """An inference-only block that shares the parameters of a Hugging Face `GPT2Block`.

    `impl` runs every stage that is not named as a keyword, as in `attention="cuda"`. Left out, it is `fused` on a
    GPU from sm_80 up and `eager` elsewhere. `matmul` is the operand type, the parameters' own unless set. `params`
    holds tunables by stage. Raises ValueError for a wrong argument or a case that a kernel does not cover.
    """
    if not all(hasattr(block, child) for child in CHILDREN):
        raise ValueError(f"from_hf takes one GPT2Block, such as model.h[5], not a {type(block).__name__}.")
    for stage in stages:
        catalog.require("stage", stage, STAGES)
    for owner in params or {}:
        catalog.require("stage", owner, (*STAGES, "block"))
    swaps = {stage: catalog.kernel(stage, name) for stage, name in stages.items() if name is not None}
    impl = None if impl is None else catalog.kernel("impl", impl)
    catalog.require("launch", launch, LAUNCHES)
    return Block(block, impl, swaps, causal=causal, matmul=matmul, launch=launch, params=params or {})


class Block(nn.Module):
    """Maps `(batch, seq, width)` to the same shape. `stages` names what runs each stage."""

    def __init__(self, source: nn.Module, impl: str | None, swaps: Mapping[str, str], **options: Any) -> None:
        super().__init__()
        for child in CHILDREN:  # under Hugging Face's names, so that the two blocks' state dicts are interchangeable
            self.add_module(child, getattr(source, child))
        self._request = source, impl, swaps, options
        self.register_load_state_dict_post_hook(lambda block, _keys: block.refresh())
        self.refresh()

    def refresh(self) -> None:
        """Repacks the weights. Call it after changing the shared parameters other than through this module."""
        source, impl, swaps, options = self._request
        weights = read_weights(source)
        spec = read_spec(source, **options)
        device, dtype = weights.qkv[0].device, weights.qkv[0].dtype
        impl = impl or default_impl(spec.arch)
        with torch.no_grad(), on_device(device):
            spans = plan({stage: swaps.get(stage, impl) for stage in STAGES}, weights, spec)
        self._spec, self._spans = spec, ranges.annotated(spans)
        card = device.index if device.type == "cuda" else None
        self._at_hand = spec.width, dtype, device, card, self._spans[0].direct  # a Module's attributes are slow to read
        self._attending = next(span for span in self._spans if "attention" in span.steps)
        self._takes_bounds = takes_bounds(self._attending.run)
        self.stages = ran_by(spans)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Skips Module's own, a tenth of a plain call's host time, unless it has something to do."""
        hooked = self._forward_hooks or self._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
        if hooked or self._compiled_call_impl:
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def forward(
        self,
        x: Tensor,
        *,
        kv: tuple[Tensor, Tensor] | None = None,
        past: Tensor | None = None,
        start: Tensor | None = None,
        length: Tensor | None = None,
    ) -> Tensor:
        """`past`, `start` and `length` are int32 `(batch,)` tensors on the device, and are left as they are.

        `kv` is a cache of two `(batch, heads, capacity, head_dim)` tensors, of which each row has filled `past`
        positions. The new tokens are written behind those; a row without room for them writes nothing and gives NaN.
        Only the keys from `start` up to `length`, counted from position 0, are attended to.
        """
        (width, dtype, device, card, direct), shape = self._at_hand, x.shape
        if len(shape) != 3 or shape[2] != width or x.dtype is not dtype or x.device != device:
            raise ValueError(
                f"The block takes (batch, seq, {width}) {dtype} on {device}, and got {tuple(shape)} "
                f"{x.dtype} on {x.device}. If the Hugging Face model has moved since, call refresh()."
            )
        if 0 in shape:
            return torch.empty_like(x)
        if card is not None and torch._C._cuda_getDevice() != card:
            with on_device(device):
                return self.forward(x, kv=kv, past=past, start=start, length=length)
        if not (kv is None and past is None and start is None and length is None):
            return self._within(x, Bounds(kv, past, start, length))
        if direct:
            return direct(x)
        tokens = Shape(shape[0], shape[1])
        value = residual = (x.detach() if x.requires_grad else x).reshape(-1, width)
        for span in self._spans:
            value, residual = span.run(value, residual, tokens)
        return value.view(shape)

    def _within(self, x: Tensor, bounds: Bounds) -> Tensor:
        check(bounds, x, self._spec)
        self._require_bounds()
        batch, seq, width = x.shape
        if bounds.kv is not None and seq > bounds.kv[0].shape[2]:  # no row has room, whatever its past
            return torch.full_like(x, torch.nan)
        tokens = Shape(batch, seq)
        value = residual = (x.detach() if x.requires_grad else x).reshape(-1, width)
        for span in self._spans:
            if span is self._attending:
                value, residual = span.run(value, residual, tokens, bounds)
            else:
                value, residual = span.run(value, residual, tokens)
        return value.view(x.shape)

    def _require_bounds(self) -> None:
        if self._takes_bounds:
            return
        if isinstance(name := self._attending.name, KernelFile) and name.whole:
            raise Unsupported(
                f"{name} runs the whole block, which is given no bounds, so it cannot run with padding or a cache. "
                "Run it without them, as in context=0, or swap your kernels in as single stages, as in mlp=FILE."
            )
        raise Unsupported(
            f"The attention of {name} takes no bounds, so it cannot run with padding or a cache. "
            "Give an attention function the keywords start=None and length=None, or use attention=eager."
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{stage}={name}" for stage, name in self.stages.items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.refresh()
        return self


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def read_weights(source: Any) -> Weights:
    def of(*layers: Any) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for layer in layers for tensor in (layer.weight, layer.bias))

    kinds = {f"{p.dtype} on {p.device}" for child in CHILDREN for p in getattr(source, child).parameters()}
    if len(kinds) > 1:
        raise Unsupported(f"The block's parameters mix {' and '.join(sorted(kinds))}. Convert it with .to() first.")
    attn, mlp = source.attn, source.mlp
    return Weights(source, of(source.ln_1), of(attn.c_attn), of(attn.c_proj), of(source.ln_2), of(mlp.c_fc, mlp.c_proj))


def read_spec(source: Any, causal: bool, matmul: str | None, launch: str, params: Mapping[str, Any]) -> Spec:
    attn, weight = source.attn, source.mlp.c_fc.weight
    if (activation := attn.config.activation_function) not in TANH_GELUS:
        raise Unsupported(f"activation_function={activation} is not supported: the mlp stage is GPT-2's tanh GELU.")
    if source.ln_1.eps != source.ln_2.eps:
        raise Unsupported(f"The two LayerNorms must share one eps, and have {source.ln_1.eps} and {source.ln_2.eps}.")
    dtype = dtype_name(weight.dtype)
    matmul = operand_type(dtype, matmul)
    (width, inner), arch = weight.shape, arch_of(weight.device)
    options = causal, dtype, matmul, arch, launch, params, ranges.tiles_traced
    return Spec(width, attn.num_heads, inner, source.ln_1.eps, attention_scale(attn), *options)


def attention_scale(attn: Any) -> float:
    scale: float = attn.head_dim**-0.5 if attn.scale_attn_weights else 1.0
    if attn.scale_attn_by_inverse_layer_idx:
        scale /= attn.layer_idx + 1
    return scale


def operand_type(dtype: str, matmul: str | None) -> str:
    if matmul is not None and matmul not in MATMULS[dtype]:
        raise ValueError(f"matmul={matmul} does not go with dtype={dtype}. Choose from {', '.join(MATMULS[dtype])}.")
    return matmul or dtype


def arch_of(device: torch.device) -> int | None:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor or None
