"""What a verdict says beyond right and wrong: another shape, bits that vary, and TF32."""

from dataclasses import replace

import pytest

from gpt2block.user_kernels.starters import starter
from gpt2block.worker.benchmark import run_job

ATTENTION = """def attention(q, k, v, causal, scale, *, start=None, length=None):
    out = eager.attention(q, k, v, causal, scale, start=start, length=length)
    if q.shape[:2] != (1, 64):
        {}
    return out
"""
AT_OTHER_SHAPES = {
    "raise ValueError('whole tiles only')": "error",
    "import gpt2block; raise gpt2block.Unsupported('whole tiles only')": "unsupported",
    "out[:, 64:] = 0": "fail",
    "return out[:, :64]": "fail",
}
QKV = """calls = []
def qkv(x, weight, bias):
    calls.append(1)
    out = eager.qkv(x, weight, bias)
    {}
    return out
"""


@pytest.mark.parametrize("body", AT_OTHER_SHAPES)
def test_a_kernel_for_whole_tiles_is_told_the_length_and_what_gives_a_time(body, verdict_on):
    run = verdict_on("attention", ATTENTION.format(body), seq=64, timed=True)
    assert run.verdict == AT_OTHER_SHAPES[body]
    assert "batch=2 seq=65" in run.reason and "trials=shape" in run.reason
    run = verdict_on("attention", ATTENTION.format(body), seq=64, timed=True, trials="shape")
    assert run.time and run.notices == (
        "Verified only at batch=1 seq=64 (trials=shape). It may be wrong at any other.",
    )


@pytest.mark.parametrize("body", ["raise ValueError", "out += 1"])
def test_a_fault_at_the_cases_own_shape_is_not_put_down_to_another(body, verdict_on):
    run = verdict_on("attention", ATTENTION.format(body), seq=32)
    assert run.verdict != "pass" and "trials=shape" not in run.reason


@pytest.mark.parametrize("context", [0, 9])
def test_verify_keeps_its_other_values_at_the_one_shape(context, write_kernel, make_job, run_here):
    clamped = "def layernorm(x, *rest):\n    return eager.layernorm(x.clamp(-99, 99), *rest)\n"
    variants = write_kernel("attention", ATTENTION.format("1 / 0")), write_kernel("layernorm", clamped, "clamped.py")
    job = make_job(*variants, seq=64, thorough=True, trials="shape")
    runs = run_here(replace(job, case=replace(job.case, context=context)))
    assert runs["mine.py"].verdict == "pass" and "outliers" in runs["clamped.py"].reason


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("step", "verdict"), [(2e-7, "pass"), (1, "fail")])
def test_a_plain_run_says_where_the_bits_vary(step, verdict, gpu, verdict_on):
    run = verdict_on("qkv", QKV.format(f"out[8:16, 256:] *= 1 + {step} * (len(calls) % 2)"), gpu=gpu)
    (notice,) = run.notices
    assert run.verdict == verdict
    assert "in the output of qkv" in notice and "tokens 8 to 15; features 256 to 383" in notice and "race" in notice


def test_a_whole_block_whose_bits_vary_gets_the_notice_with_its_time(verdict_on):
    text = starter("block", "torch") + "\nright = block\ndef block(x, *rest):\n"
    run = verdict_on("block", text + "    return right(x, *rest) * (1 + 2e-7 * torch.randn_like(x))\n", timed=True)
    assert run.time and "in the block's output" in run.notices[0]


def test_steady_bits_get_no_notice(verdict_on):
    assert verdict_on("qkv", QKV.format("pass"), thorough=True).notices == ()


def test_errors_of_tf32s_size_name_it_and_larger_ones_do_not(verdict_on):
    truncated = QKV.format("out = eager.qkv(*((t.view(torch.int32) & -8192).view(t.dtype) for t in (x, weight)), bias)")
    run = verdict_on("qkv", truncated)
    assert run.verdict == "fail" and "TF32" in run.reason and "matmul=tf32" in run.reason
    assert "TF32" not in verdict_on("qkv", QKV.format("out -= bias"), "no_bias.py").reason


@pytest.mark.gpu
def test_a_stage_that_reuses_its_output_is_told_so_by_the_timed_calls(verdict_on):
    text = "import torch\nkept = {}\ndef proj(x, w, bias, residual):\n"
    text += "    return kept.setdefault(x.shape, torch.empty_like(x)).copy_(x @ w + bias + residual)\n"
    run = verdict_on("proj", text, timed=True, gpu=True)
    assert run.verdict == "fail" and "timed calls of proj" in run.reason and "must return a new tensor" in run.reason


@pytest.mark.gpu
def test_a_function_compiled_with_its_own_graphs_is_told_which_mode_to_use(write_kernel, make_job):
    """In workers, since the first one ends when its capture fails."""
    text = (
        "@torch.compile(mode='reduce-overhead')\ndef proj(x, w, bias, residual):\n    return x @ w + bias + residual\n"
    )
    (run,) = run_job(make_job(write_kernel("proj", text), gpu=True, timed=True, timeout=300)).runs
    assert run.verdict in ("error", "fail"), run  # PyTorch raises for some overwritten outputs, and not for others
    assert "max-autotune-no-cudagraphs" in run.reason and not run.time, run.reason
