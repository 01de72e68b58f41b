"""Seeded blocks, and a check that compares a result with float64, row by row.

A row's unit of error is PyTorch's own error on that row at the same precision, plus one rounding of the row's size.
"""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GPT2Config
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from gpt2block.core.precision import torch_dtype
from gpt2block.families import family_of
from gpt2block.impls import eager
from gpt2block.models.from_hf import read_spec, read_weights

EPS = 1e-5
ROUNDING = {"bf16": 2**-8, "fp16": 2**-9, "tf32": 2**-9, "fp32": 2**-18, "fp8": 2**-6}
# (rms, any one element), in units. An outlier's own rounding is many units of its row, so it gets no test by element.
ORDINARY, OUTLIERS = (3, 20), (8, float("inf"))


def normal(*shape, like, seed=0):
    """Values of `like`'s type, drawn on its device."""
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=like.device).to(like.dtype)


def new_hf_block(width, heads, dtype="fp32", device="cpu", layer=0, seed=0, **options):
    """Non-zero biases, varied norm weights and peaked attention: Hugging Face's own initialisation hides faults."""
    with torch.device(device):
        block = GPT2Block(GPT2Config(n_embd=width, n_head=heads, **{"attn_implementation": "sdpa", **options}), layer)
    for index, (name, parameter) in enumerate(block.named_parameters()):
        noise = normal(*parameter.shape, like=parameter, seed=1000 + 100 * seed + index)
        if parameter.dim() == 2:
            parameter.data = noise * len(parameter) ** -0.5 * (1.5 if "c_attn" in name else 1)
        else:
            parameter.data = 0.5 * noise if name.endswith("bias") else 1 + 0.2 * noise
    return block.to(torch_dtype(dtype)).eval()


hf_block = functools.cache(new_hf_block)  # shared between tests, so never modified


def parameters(block):
    return [parameter.detach() for parameter in block.parameters()]


def weights_of(block):
    return read_weights(block, family_of(block))


def spec_of(block, matmul=None, **settings):
    """What `from_hf` tells an implementation about `block`."""
    return read_spec(weights_of(block), matmul, causal=True, **settings)


def whole_block(x, *w, heads, causal=True, matmul=None):
    """The eager stages in a row. `w` is in GPT2Block's order."""
    batch, seq, width = x.shape
    rows = x.reshape(-1, width)
    mixed = eager.qkv(eager.layernorm(rows, *w[0:2], EPS), *w[2:4], matmul=matmul)
    q, k, v = mixed.view(batch, seq, 3, heads, -1).unbind(2)
    attended = eager.attention(q, k, v, causal, (width // heads) ** -0.5, matmul=matmul).reshape(-1, width)
    rows = eager.proj(attended, *w[4:6], rows, matmul=matmul)
    return eager.mlp(eager.layernorm(rows, *w[6:8], EPS), *w[8:12], rows, matmul=matmul).view(x.shape)


def constant_row_slack(x):
    """A constant row has no variance, so LayerNorm multiplies the fp32 roundings of its mean by eps^-1/2."""
    return x.flatten(0, -2)[:, 0].abs().double() * 2**-20 * EPS**-0.5


def assert_right(got, function, args, matmul, *, residual=None, limits=ORDINARY, slack=0.0):
    """`got` is `function(*args)`, as nearly as PyTorch gets it with `matmul` operands. NaN never passes."""
    want = function(*(arg.double() if torch.is_tensor(arg) else arg for arg in args))
    # fp16 has the ten mantissa bits of TF32, and a CPU has it too. cuDNN would build a plan for every new shape.
    keywords = {} if function is eager.layernorm else {"matmul": "fp16" if matmul == "tf32" else matmul}
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        peer = function(*args, **keywords)
    assert (got.shape, got.dtype, got.device) == (peer.shape, peer.dtype, peer.device)

    size = rms(want) if residual is None else torch.maximum(rms(want), rms(residual))
    unit = rms(peer - want) + ROUNDING[matmul] * size + slack
    assert unit.isfinite().all(), "PyTorch itself is not finite here"
    error = rows_of(got - want)
    for kind, units, limit in zip(("rms", "largest"), (rms(error), error.abs().amax(1)), limits, strict=True):
        wrong = (~(units <= limit * unit)).nonzero().flatten().tolist()
        assert not wrong, (
            f"{len(wrong)} of {len(unit)} rows are wrong, the first at {wrong[:8]} and the last at {wrong[-1]}: "
            f"{kind} error up to {(units / unit).max():.3g} units, of {limit} allowed"
        )


def assert_block_right(got, x, source, matmul, causal=True, **options):
    function = functools.partial(whole_block, heads=source.attn.num_heads, causal=causal)
    assert_right(got, function, (x, *parameters(source)), matmul, residual=x, **options)


def rows_of(tensor):
    """One row per token. Attention's results have their heads side by side."""
    return tensor.double().flatten(2).flatten(0, 1) if tensor.dim() > 2 else tensor.double()


def rms(tensor):
    return rows_of(tensor).square().mean(1).sqrt()
