"""The names, signatures and operators that a released program can use."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import gpt2block
import gpt2block.ops
import gpt2block.patching
from gpt2block.block import Block
from gpt2block.contract import Unsupported
from tests.compatibility.commands import ROOT, STAGES, tiny_model

ARGUMENTS = {
    "layernorm": ("x", "weight", "bias", "eps"),
    "qkv": ("x", "weight", "bias"),
    "attention": ("q", "k", "v", "causal", "scale"),
    "proj": ("x", "weight", "bias", "residual"),
    "mlp": ("x", "fc_weight", "fc_bias", "out_weight", "out_bias", "residual"),
}
SCHEMAS = {
    "layernorm": "Tensor x, Tensor weight, Tensor bias, float eps",
    "qkv": "Tensor x, Tensor weight, Tensor bias",
    "attention": "Tensor q, Tensor k, Tensor v, bool causal, float scale, Tensor? start=None, Tensor? length=None",
    "proj": "Tensor x, Tensor weight, Tensor bias, Tensor residual",
    "mlp": "Tensor x, Tensor fc_weight, Tensor fc_bias, Tensor out_weight, Tensor out_bias, Tensor residual",
}
WEIGHTS = {"qkv": slice(1, 3), "proj": slice(1, 3), "mlp": slice(1, 5)}  # of the arguments, those that `pack_` takes
GEMM_RUNGS = ("naive", "coalesced", "shared", "registers", "vectors", "pipeline", "wmma", "mma", "wgmma", "persistent")
RUNGS = {
    "layernorm": ("thread", "warp", "vectors"),
    "attention": ("scores", "online", "mma", "wgmma"),
    "qkv": (*GEMM_RUNGS, "epilogues", "folded", "dependent"),
    "proj": GEMM_RUNGS,
    "mlp": GEMM_RUNGS,
}
TOLERANCE = {None: 1e-4, "fp32": 1e-4, "fp16": 2e-2}


class Released:
    """The signatures alone."""

    def from_hf(block, impl=None, *, causal=True, matmul=None, launch="auto", params=None, **stages): ...
    def patch(model, impl=None, *, matmul=None, launch="auto", params=None, **stages): ...
    def unpatch(model): ...
    def forward(self, x, *, kv=None, past=None, start=None, length=None): ...


def stage_case(stage, device="cpu", dtype=torch.float32):
    """A stage's arguments, and its result in float64."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0):
        return (scale * torch.randn(shape, generator=generator)).to(dtype).double()

    def layer(rows, columns):
        return draw(rows, columns, scale=rows**-0.5), draw(columns)

    x, residual = draw(5, 64), draw(5, 64)
    if stage == "layernorm":
        args = x, draw(64), draw(64), 1e-2
        expected = F.layer_norm(x, (64,), *args[1:])
    elif stage == "qkv":
        args = x, *layer(64, 192)
        expected = x @ args[1] + args[2]
    elif stage == "attention":
        args = *draw(3, 2, 5, 2, 64), True, 0.1
        heads_first = (tensor.transpose(1, 2) for tensor in args[:3])
        expected = F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=0.1).transpose(1, 2)
    elif stage == "proj":
        args = x, *layer(64, 64), residual
        expected = residual + x @ args[1] + args[2]
    else:
        args = x, *layer(64, 128), *layer(128, 64), residual
        expected = residual + F.gelu(x @ args[1] + args[2], approximate="tanh") @ args[3] + args[4]
    return [arg.to(device, dtype) if torch.is_tensor(arg) else arg for arg in args], expected


def assert_right(found, expected, matmul=None, dtype=torch.float32):
    assert found.dtype == dtype
    torch.testing.assert_close(found.cpu().double(), expected, atol=TOLERANCE[matmul], rtol=TOLERANCE[matmul])


def impl_module(name):
    return importlib.import_module(f"gpt2block.impls.{name}")


@pytest.fixture(scope="module")
def hf_block():
    return tiny_model(n_embd=64, n_head=1, n_layer=1).transformer.h[0]


@pytest.mark.parametrize("name", ["from_hf", "patch", "unpatch", "forward"])
def test_a_function_keeps_its_parameters_and_any_new_one_is_optional(name):
    function = Block.forward if name == "forward" else getattr(gpt2block, name)
    released, today = (inspect.signature(f).parameters for f in (getattr(Released, name), function))
    for position, old in enumerate(released.values()):
        assert (today[old.name].kind, today[old.name].default) == (old.kind, old.default), old.name
        assert old.kind is not old.POSITIONAL_OR_KEYWORD or list(today)[position] == old.name
    added = (new for new in today.values() if new.name not in released and new.kind is not new.VAR_KEYWORD)
    assert [new.name for new in added if new.default is new.empty] == []


def test_the_released_import_paths_give_the_public_objects(hf_block):
    assert (gpt2block.patching.patch, gpt2block.patching.unpatch) == (gpt2block.patch, gpt2block.unpatch)
    assert isinstance(gpt2block.from_hf(hf_block), Block)
    assert issubclass(Unsupported, ValueError)
    with pytest.raises(Unsupported):
        gpt2block.from_hf(hf_block, impl="cuda")


def test_importing_the_package_does_not_import_pytorch():
    check = "import sys, gpt2block; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_a_block_names_its_stages_shares_its_parameters_and_refreshes():
    source = tiny_model(n_embd=16, n_head=1, n_layer=1).transformer.h[0]
    block = gpt2block.from_hf(source, "eager", proj="kernels/tunable.py", params={"proj": {"gain": 1}})
    assert block.stages == dict.fromkeys(STAGES, "eager") | {"proj": "kernels/tunable.py"}
    assert list(block.state_dict()) == list(source.state_dict())
    source.attn.c_proj.weight.data *= 2
    block.refresh()
    x = torch.randn(2, 1, 16)
    with torch.no_grad():
        torch.testing.assert_close(block(x), source(x))


def test_a_block_writes_a_dense_cache_in_the_released_layout(hf_block):
    block, x = gpt2block.from_hf(hf_block), torch.randn(2, 4, 64)
    k, v = torch.zeros(2, 2, 1, 6, 64)
    past = torch.zeros(2, dtype=torch.int32)
    pieces = block(x[:, :3], kv=(k, v), past=past), block(x[:, 3:], kv=(k, v), past=past + 3)
    torch.testing.assert_close(torch.cat(pieces, 1), block(x), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        _, *expected = hf_block.attn.c_attn(hf_block.ln_1(x)).chunk(3, -1)
    torch.testing.assert_close([k[:, 0, :4], v[:, 0, :4]], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stage", RUNGS)
def test_a_rung_is_refused_for_the_cpu_and_not_as_unknown(stage, hf_block):
    for rung in RUNGS[stage]:
        with pytest.raises(Unsupported, match=r"GPU|CPU"):
            gpt2block.from_hf(hf_block, "eager", **{stage: f"ladder.{rung}"})


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("impl", ["cuda", "triton"])
def test_an_operator_keeps_its_schema(impl, stage):
    """It may gain arguments with defaults, as PyTorch's own operators do."""
    released = torch._C.parse_schema(f"gpt2block::{impl}_{stage}({SCHEMAS[stage]}, *, str? matmul=None) -> Tensor")
    today = getattr(torch.ops.gpt2block, f"{impl}_{stage}").default._schema
    assert today.is_backward_compatible_with(released), today


@pytest.mark.parametrize("stage", STAGES)
def test_a_triton_operator_is_right_on_a_cpu(stage):
    args, expected = stage_case(stage)
    assert_right(getattr(torch.ops.gpt2block, f"triton_{stage}")(*args, matmul="fp32"), expected)


@pytest.mark.parametrize("impl", ["hf", "compile", "fused", "fused_triton", "ladder"])
def test_an_implementation_without_stage_functions_can_be_imported(impl):
    assert impl_module(impl).__name__ == f"gpt2block.impls.{impl}"


@pytest.mark.parametrize("impl", ["eager", "libs", "triton", "cuda", "cuda_mma", "cuda_fp32"])
def test_the_stage_functions_take_their_released_arguments(impl):
    module = impl_module(impl)
    for stage, names in ARGUMENTS.items():
        signature = inspect.signature(getattr(module, stage))
        assert tuple(signature.parameters)[: len(names)] == names
        keywords = {"layernorm": (), "attention": ("matmul", "start", "length")}.get(stage, ("matmul",))
        signature.bind(*names, **dict.fromkeys(keywords))
    for stage in WEIGHTS if impl in ("triton", "cuda", "cuda_mma") else ():
        weights = ARGUMENTS[stage][WEIGHTS[stage]]
        inspect.signature(getattr(module, f"pack_{stage}")).bind(*weights, matmul=None)
        inspect.signature(getattr(module, stage)).bind(*ARGUMENTS[stage], packed=None)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("impl", ["eager", "triton"])
def test_a_stage_function_is_right_when_called_directly(impl, stage):
    function, (args, expected) = getattr(impl_module(impl), stage), stage_case(stage)
    assert_right(function(*args), expected)
    if stage != "layernorm":
        exact, rounded = (function(*args, matmul=matmul) for matmul in ("fp32", "fp16"))
        assert_right(exact, expected, "fp32")
        assert_right(rounded, expected, "fp16")
        assert (rounded - exact).abs().max() > TOLERANCE["fp32"], "matmul=fp16 was ignored"


@pytest.mark.parametrize("impl", ["eager", "triton"])
def test_attention_called_directly_takes_bounds(impl):
    (q, k, v, causal, scale), _ = stage_case("attention")
    start, length = torch.tensor([[1, 1], [4, 4]], dtype=torch.int32)
    out = impl_module(impl).attention(q[:, 3:4], k, v, causal, scale, start=start, length=length)
    visible = (tensor.double().transpose(1, 2) for tensor in (q[:, 3:4], k[:, 1:4], v[:, 1:4]))
    assert_right(out, F.scaled_dot_product_attention(*visible, scale=scale).transpose(1, 2))


@pytest.mark.parametrize("stage", WEIGHTS)
def test_tritons_stages_take_packed_weights_and_tunables(stage):
    triton, (args, expected) = impl_module("triton"), stage_case(stage)
    packed = getattr(triton, f"pack_{stage}")(*args[WEIGHTS[stage]], "fp16")
    assert_right(getattr(triton, stage)(*args, matmul="fp16", packed=packed, block_m=64), expected, "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "impl", ["eager", "libs", "triton", "cuda_mma", pytest.param("cuda", marks=pytest.mark.hopper)]
)
def test_a_stage_function_and_its_operator_are_right_on_a_card(impl, stage):
    module, (args, expected) = impl_module(impl), stage_case(stage, "cuda", torch.float16)
    packs = impl not in ("eager", "libs") and stage in WEIGHTS
    packed = {"packed": getattr(module, f"pack_{stage}")(*args[WEIGHTS[stage]], matmul="fp16")} if packs else {}
    assert_right(getattr(module, stage)(*args, **packed), expected, "fp16", torch.float16)
    if impl in ("cuda", "triton"):
        assert_right(getattr(torch.ops.gpt2block, f"{impl}_{stage}")(*args), expected, "fp16", torch.float16)
