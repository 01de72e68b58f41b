"""What a fusion in CUDA is handed. PyTorch stands in for the library, and reads nothing but the struct."""

import ctypes
import functools

import pytest
import torch

import gpt2block
from gpt2block.core import planner
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import FUSIONS
from gpt2block.core.fusions import keys_in_use
from gpt2block.core.impl import Impl
from gpt2block.core.spec import AttentionMetadata, ForwardContext, chain
from gpt2block.impls import eager
from gpt2block.native.fusions import NativeFusions
from gpt2block.native.stages import NativeStages, StageSource


def at(address, *shape, dtype=torch.float32):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=dtype).view(shape)


def normalised(x, a):
    return eager.layernorm(x, at(a.norm_weight, a.width), at(a.norm_bias, a.width), a.eps)


def projected(x, a):
    return eager.proj(x, at(a.weight, a.width, a.width), at(a.bias, a.width), at(a.residual, *x.shape))


def layernorm_qkv(a):
    weights = at(a.weight, a.width, a.out_features), at(a.bias, a.out_features)
    at(a.out, a.rows, a.out_features).copy_(eager.qkv(normalised(at(a.x, a.rows, a.width), a), *weights))


def attention_proj(a):
    def heads(view, seq):
        shape, strides = (a.batch, seq, a.heads, a.head_dim), (view.batch_stride, view.seq_stride, view.head_stride, 1)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return at(view.data, extent).as_strided(shape, strides)

    lengths = {name: (to := getattr(a, name)) and at(to, a.batch, dtype=torch.int32) for name in ("start", "length")}
    q, k, v = heads(a.q, a.seq), heads(a.k, a.keys), heads(a.v, a.keys)
    mixed = eager.attention(q, k, v, bool(a.causal), a.scale, **lengths).reshape(-1, a.width)
    at(a.out, *mixed.shape).copy_(projected(mixed, a))


def proj_layernorm(a):
    residual = at(a.new_residual, a.rows, a.width).copy_(projected(at(a.x, a.rows, a.width), a))
    at(a.out, a.rows, a.width).copy_(normalised(residual, a))


def layernorm_mlp(a):
    x = at(a.x, a.rows, a.width)
    fc = at(a.fc_weight, a.width, a.inner), at(a.fc_bias, a.inner)
    out = at(a.out_weight, a.inner, a.width), at(a.out_bias, a.width)
    at(a.out, a.rows, a.width).copy_(eager.mlp(normalised(x, a), *fc, *out, x))


class Library:
    def __init__(self, takes_lengths, key, like, name, **options):
        self.name, self.takes_lengths = name, takes_lengths

    def pack(self, args, device):
        return torch.tensor([args.width])

    def __call__(self, args, device, packed):
        assert packed.item() == args.width
        globals()[self.name](args)


@pytest.fixture
def outputs(source, monkeypatch, tmp_path):
    """Those of the block with the fusion, and of eager."""

    def run(key, metadata=None, takes_lengths=True):
        monkeypatch.setattr(NativeStages, "function", staticmethod(functools.partial(Library, takes_lengths)))
        mine = Impl(name="mine.cu", functions=NativeFusions(StageSource([tmp_path / "mine.cu"])).functions())
        plain = gpt2block.from_hf(source, "eager").plan
        owners = {name: mine if name == key else eager.IMPL for name in keys_in_use([key])}
        fused, x = planner.plan(owners, plain.weights, plain.spec), torch.randn(10, 64)
        return [chain(plan.steps)(x, x, ForwardContext(2, 5, metadata))[0] for plan in (fused, plain)]

    return run


@pytest.mark.parametrize("key", FUSIONS)
def test_the_struct_holds_all_that_the_fusion_needs(key, outputs):
    torch.testing.assert_close(*outputs(key))


def test_attention_proj_is_given_lengths_only_if_it_exports_the_symbol(outputs):
    metadata = AttentionMetadata(None, torch.tensor([0, 2]).int(), torch.tensor([4, 5]).int())
    torch.testing.assert_close(*outputs("attention+proj", metadata))
    with pytest.raises(Unsupported, match=r"mine\.cu takes no sequence lengths.* attention_proj_takes_bounds"):
        outputs("attention+proj", metadata, takes_lengths=False)
