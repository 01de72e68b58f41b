"""What `hf`, `eager` and `libs` owe beyond arithmetic: the mask, no dropout, `matmul`, and no flags left behind."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import gpt2block
from gpt2block.core.errors import Unsupported
from gpt2block.core.spec import ForwardContext, chain
from gpt2block.impls import eager, libs
from tests.impls.cases import cases, each, either_mask
from tests.impls.reference import (
    assert_block_right,
    hf_block,
    new_hf_block,
    normal,
    parameters,
    spec_of,
    weights_of,
    whole_block,
)

IN_FP32 = [
    *(case for impl in ("hf", "eager") for case in cases("cpu", impl, "fp32", "fp32-fp16")),
    *(case for impl in ("hf", "eager", "libs") for case in cases("cuda", impl, "fp32", "fp32-tf32", "fp32-fp16")),
]


def flags():
    cuda = torch.backends.cuda
    precisions = cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    return *precisions, cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled(), torch.is_autocast_enabled()


@pytest.fixture(params=["off", "on_overall", "on_by_backend"])
def process_tf32(request):
    if request.param == "on_overall":
        torch.set_float32_matmul_precision("high")
    elif request.param == "on_by_backend":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.set_float32_matmul_precision("highest")


def test_the_reference_of_these_tests_is_hugging_face():
    source = new_hf_block(32, 2, attn_implementation="eager").double()
    x = normal(2, 9, 32, like=source.ln_1.weight)
    mask = torch.full((1, 1, 9, 9), float("-inf"), dtype=x.dtype).triu(1)
    torch.testing.assert_close(whole_block(x, *parameters(source), heads=2), source(x, attention_mask=mask))


@either_mask
def test_eagers_block_is_hugging_faces(causal):
    source = new_hf_block(32, 2, layer=3, attn_implementation="eager", scale_attn_by_inverse_layer_idx=True).double()
    x = normal(2, 9, 32, like=source.ln_1.weight)
    mask = torch.full((1, 1, 9, 9), float("-inf") if causal else 0, dtype=x.dtype).triu(1)
    got = eager.block(x, source.state_dict(), heads=2, eps=1e-5, causal=causal, scale=16**-0.5 / 4)
    torch.testing.assert_close(got, source(x, attention_mask=mask))


@pytest.mark.parametrize("fault", [float("nan"), 1e-3])
def test_the_check_of_these_tests_sees_one_wrong_element(fault):
    source = hf_block(32, 2)
    x = normal(2, 9, 32, like=source.ln_1.weight)
    got = gpt2block.from_hf(source, "eager")(x)
    got[-1, -1, -1] += fault
    with pytest.raises(AssertionError, match="1 of 18 rows are wrong"):
        assert_block_right(got, x, source, "fp32")


@either_mask
@pytest.mark.parametrize("attention", [None, "eager", "sdpa"])
def test_hf_masks_as_asked_and_never_drops_out(attention, causal):
    source = new_hf_block(32, 2, attn_implementation=attention).train()
    x = normal(2, 9, 32, like=source.ln_1.weight)
    got = gpt2block.from_hf(source, "hf", causal=causal)(x)
    assert_block_right(got, x, source, "fp32", causal)
    assert not got.requires_grad
    assert source.training and source.attn.is_causal and source.attn.config._attn_implementation == attention


@each(IN_FP32)
def test_matmul_is_honoured_whatever_the_process_set(case, process_tf32):
    x, before = case.normal(3, 17, case.width), flags()
    got = case.block()(x)
    assert flags() == before
    assert_block_right(got, x, case.source(), case.matmul)
    if case.matmul != "fp32":
        with pytest.raises(AssertionError, match="rows are wrong"):
            assert_block_right(got, x, case.source(), "fp32")


@pytest.mark.parametrize("impl", ["hf", "eager", "compile"])
def test_tf32_is_refused_on_a_cpu(impl):
    with pytest.raises(Unsupported, match=r"matmul=tf32.*a CPU"):
        gpt2block.from_hf(hf_block(32, 2), impl, matmul="tf32")


@pytest.mark.parametrize("impl", ["hf", "eager", "compile"])
def test_a_tunable_is_refused_where_there_is_none(impl):
    with pytest.raises(ValueError, match=r"params\.mlp\.block_m is not a tunable"):
        gpt2block.from_hf(hf_block(32, 2), impl, params={"mlp": {"block_m": 64}})


def test_libs_is_refused_on_a_cpu():
    with pytest.raises(Unsupported, match=r"libs.*NVIDIA GPU"):
        gpt2block.from_hf(hf_block(32, 2), "libs")


def test_the_sublayers_of_libs_add_up_to_the_block():
    source = hf_block(48, 2)
    x = normal(18, 48, like=source.ln_1.weight)
    sublayers = libs.ATTENTION_SUBLAYER, libs.MLP_SUBLAYER
    run = chain([libs.fuse(steps, weights_of(source), spec_of(source)).run for steps in sublayers])
    got, _ = run(x, x, ForwardContext(2, 9))
    assert_block_right(got.view(2, 9, 48), x.view(2, 9, 48), source, "fp32")


@pytest.mark.parametrize(("batch", "seq", "backend"), [(1, 128, "flash"), (1, 200, "cudnn"), (32, 16, "cudnn")])
def test_libs_takes_flash_for_a_few_short_sequences(batch, seq, backend):
    assert libs.fastest_backend(torch.empty(batch, seq, 12, 64)) == backend


@pytest.mark.gpu
def test_running_libs_first_leaves_pytorch_its_own_choice_of_attention():
    def choice_after(line):  # PyTorch settles it once in a process
        script = (
            "import torch; from gpt2block.impls import libs;"
            f"q = torch.zeros(1, 256, 12, 64, device='cuda', dtype=torch.float16); {line};"
            "print(torch._fused_sdp_choice(*[q.transpose(1, 2)] * 3))"
        )
        return subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout

    assert choice_after("libs.attention(q, q, q, True, 0.125)") == choice_after("pass")


def test_libs_names_its_attention_backends():
    spec = spec_of(hf_block(32, 2), params={"attention": {"backend": "flsh"}})
    with pytest.raises(ValueError, match=r"Did you mean params\.attention\.backend=flash"):
        libs.check("attention", dataclasses.replace(spec, arch=90))
