"""PyTorch's FlashAttention-2 on a cache as it lies, with each row's length read on the device.

Its variable-length form takes one run of keys, and where each row starts in it. With `seqused_k` it reads only so many
of a row's keys, puts the last query at the last of those, and gives zeros where there are none.
"""

import torch
from torch import Tensor

from gpt2block.native import torch_private
from gpt2block.native.library import has_vector_strides

LARGEST_HEAD = 256
MOST_ROWS = 65535  # a grid's second dimension

_row_starts: dict[tuple[int, int, torch.device], Tensor] = {}  # kept for good, since a CUDA graph may read them


def covers(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not q.is_cuda or q.dtype == torch.float32 or torch.cuda.get_device_capability(q.device) < (8, 0):
        return False
    if q.shape[3] % 8 or q.shape[3] > LARGEST_HEAD or len(q) > MOST_ROWS or k.stride() != v.stride():
        return False
    return all(map(has_vector_strides, (q, k, v))) and k.stride(0) % k.stride(1) == 0


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, length: Tensor) -> Tensor:
    """No `length` may be negative or past the keys. Under a causal mask, none but 0 may be below the queries'."""
    batch, seq = q.shape[:2]
    keys = k.shape[1]
    pitch = k.stride(0) // k.stride(1)
    k, v = (t.as_strided(((batch - 1) * pitch + keys, *t.shape[2:]), t.stride()[1:]) for t in (k, v))
    starts = row_starts(batch, seq, q.device), row_starts(batch, pitch, q.device)
    out = torch_private.flash_attention(
        q.flatten(0, 1), k, v, *starts, seq, keys, 0.0, causal, False, scale=scale, seqused_k=length.contiguous()
    )
    return out.unflatten(0, (batch, seq))


def row_starts(batch: int, pitch: int, device: torch.device) -> Tensor:
    if (starts := _row_starts.get((batch, pitch, device))) is None:
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * pitch
        if not (starts.is_cuda and torch.cuda.is_current_stream_capturing()):  # or only a replay would fill it
            _row_starts[batch, pitch, device] = starts
    return starts
