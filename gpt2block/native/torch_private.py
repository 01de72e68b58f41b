"""Every private name of PyTorch that the project uses. Each saves host time, or has no public counterpart.

It imports nothing of the project, so every layer may use it. Its test shows what a new PyTorch has changed.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

LOADED = -1  # the key of a hook. PyTorch's own count up from 0

addmm_activation = torch._addmm_activation  # cuBLASLt's GEMM with a bias and GELU in its epilogue
choose_attention_backend = torch._fused_sdp_choice
scaled_mm = torch._scaled_mm  # cuBLASLt's GEMM on FP8 operands
spin = torch.cuda._sleep  # keeps the current stream busy for so many cycles
version = operator.attrgetter("_version")  # of a tensor: how often it, or a view of it, has been written to

if torch.backends.cuda.is_built():
    current_device = torch._C._cuda_getDevice
    current_stream = torch._C._cuda_getCurrentRawStream  # of a device's index, as a cudaStream_t
    is_capturing = torch._C._cuda_isCurrentStreamCapturing
    # From PyTorch's allocator, which orders any reuse on the stream, but without the cost of making a tensor.
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete
    empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]  # twice torch.empty's speed


def inductor(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    """The default backend of `torch.compile`."""
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def flash_attention(*arguments: Any, scale: float, seqused_k: Tensor) -> Tensor:
    """FlashAttention-2's variable-length form."""
    return torch.ops.aten._flash_attention_forward(*arguments, scale=scale, seqused_k=seqused_k)[0]


class WatchedModule(nn.Module):
    """Is told when its parameters may have been replaced or rewritten."""

    def after_conversion(self) -> None:
        """After `.to()`, `.half()`, `.cuda()` and the like."""

    def before_loading(self) -> None:
        """Before `load_state_dict` reaches it."""

    def after_loading(self) -> None:
        """Once `load_state_dict` has loaded it and its children."""

    def forget_loading(self) -> None:
        """Removes the hook that loading leaves."""
        self._load_state_dict_post_hooks.pop(LOADED, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.after_conversion()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.before_loading()
        self._load_state_dict_post_hooks[LOADED] = lambda module, keys: module.after_loading()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        hooks = OrderedDict(self._load_state_dict_post_hooks)
        hooks.pop(LOADED, None)
        return {**super().__getstate__(), "_load_state_dict_post_hooks": hooks}


class LeanModule(WatchedModule):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Skips Module's own, a tenth of a plain call's host time, unless it has something to do."""
        hooked = self._forward_hooks or self._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
        if hooked or self._compiled_call_impl:
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)


def pack_int4(pairs: Tensor, inner_k_tiles: int) -> Tensor:
    """`pairs` is uint8 `(out, in / 2)`, with the first input in the high half."""
    return torch._convert_weight_to_int4pack(pairs, inner_k_tiles)


def int4_mm(x: Tensor, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, packed, group, scales_and_offsets)


def submodules(module: nn.Module) -> Iterator[nn.Module]:
    """`modules()` without `module` itself, in a fraction of the time."""
    for child in module._modules.values():
        if child is not None:
            yield child
            yield from submodules(child)


def parameter_versions(modules: list[nn.Module]) -> list[tuple[int, int]]:
    return versions(p for module in modules for p in module._parameters.values() if p is not None)


def versions(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Each one's address, and how often it has been written to. One made in inference mode keeps no count."""
    return [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]


def own_buffers(module: nn.Module) -> list[Tensor]:
    """`buffers(recurse=False)` in a fraction of the time."""
    return [buffer for buffer in module._buffers.values() if buffer is not None]


def has_hooks(module: nn.Module, *ignored_sources: str) -> bool:
    """Whether a call would run a forward hook that is not from one of the Python modules `ignored_sources`."""
    if not module._forward_pre_hooks and not module._forward_hooks:
        return False
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return any(getattr(hook, "__module__", None) not in ignored_sources for hook in hooks)


def has_global_hooks() -> bool:
    return bool(_global_forward_hooks or _global_forward_pre_hooks)
