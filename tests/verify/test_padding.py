"""The verdict, the timing and the profile of a padded batch."""

from dataclasses import replace

import pytest
import torch

from gpt2block.core import masking
from gpt2block.core.family import STEPS
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.impls import eager
from gpt2block.models.blocks import attention_mask
from gpt2block.results.job import Model, Variant
from gpt2block.user_kernels.files import locate
from gpt2block.verify import reference
from gpt2block.verify.reference import Reference
from gpt2block.verify.trials import prepare
from gpt2block.worker.under_tool import ProfileRequest, SanitizeRequest
from tests.whole_models import real_gpt2  # noqa: F401 (a fixture)

TINY, GPT2 = Model("random", GPT2Architecture(32, 2)), Model("random", GPT2Architecture())
CPU = torch.device("cpu")


@pytest.fixture
def padded(make_job):
    def make(*variants, padding=0.3, context=0, batch=3, model=TINY, **changes):
        job = make_job(*variants, batch=batch, model=model, **changes)
        return replace(job, case=replace(job.case, context=context, padding=padding))

    return make


def with_start(change):
    def attention(q, k, v, causal, scale, *, start=None, length=None):
        return eager.attention(q, k, v, causal, scale, start=change(start), length=length)

    return attention


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_is_the_stock_block_on_each_row_without_its_padding(padded, causal, monkeypatch):
    monkeypatch.setattr(reference, "TOKENS_AT_ONCE", 48)
    monkeypatch.setattr(reference, "SCORES_AT_ONCE", 500)
    trial = prepare(padded("eager", causal=causal), CPU).activations
    got = trial.expect(STEPS).value_out.exact
    block = trial.source.double()
    for row, start in enumerate(trial.starts):
        x = trial.x[row : row + 1, start:].double()
        torch.testing.assert_close(got[row, start:], block(x, attention_mask=attention_mask(x, causal))[0].float())


@pytest.mark.parametrize("padding", [0.2, 0.8])
def test_the_reference_with_a_cache_is_the_end_of_the_plain_one(padded, padding):
    cached, plain = (
        prepare(padded("eager", padding=padding, context=context, seq=24 - context), CPU).activations
        for context in (16, 0)
    )
    got, wanted = (trial.expect(STEPS).value_out.exact[:, -8:][~cached.padded] for trial in (cached, plain))
    torch.testing.assert_close(got, wanted)


def test_the_mask_ends_with_the_call(padded):
    trial = prepare(padded("eager"), CPU).activations
    exact = Reference(trial.source, torch.float64, causal=True)
    before, masked, after = (exact.run(STEPS, trial.x, trial.x, starts=s)[0] for s in ((), trial.starts, ()))
    assert torch.equal(before, after) and not torch.equal(before, masked)


@pytest.mark.parametrize(
    "case",
    [
        {"dtype": "bf16"},
        {"dtype": "fp16", "causal": False, "padding": 0.9},
        {"padding": 1},
        {"padding": 1e-9, "trials": "shape"},
        {"seq": 1},
        {"seq": 1, "context": 70, "dtype": "bf16"},
        {"seq": 1, "context": 70, "padding": 1, "dtype": "fp16"},
        {"seq": 20, "context": 9, "padding": 0.6},
        {"seq": 20, "context": 9, "padding": 0.6, "causal": False, "trials": "shape"},
    ],
    ids=str,
)
def test_honest_blocks_pass_every_trial_and_are_timed(padded, run_here, case):
    runs = run_here(padded("eager", "hf", thorough=True, timed=True, **case))
    assert [(run.verdict, run.reason) for run in runs.values()] == [("pass", None)] * 2
    assert all(span.time for run in runs.values() for span in run.spans)


@pytest.mark.parametrize("trials", ["all", "shape"])
@pytest.mark.parametrize("padding", [1e-9, 0.3, 1])
@pytest.mark.parametrize(("seq", "context"), [(129, 0), (1, 1023), (5, 40)])
def test_a_kernel_that_ignores_start_fails(padded, run_here, own_kernels, seq, context, padding, trials):
    own_kernels(attention=with_start(lambda start: None))
    job = padded("own", seq=seq, context=context, padding=padding, dtype="bf16", trials=trials, timed=True)
    run = run_here(job)["own"]
    assert (run.verdict, run.failed_stage, run.time, run.diagnosis.trial) == ("fail", "attention", None, "probe")


def test_that_kernel_passes_without_padding_and_its_failure_points_at_start(padded, run_here, own_kernels):
    own_kernels(attention=with_start(lambda start: None))
    assert run_here(padded("own", padding=0))["own"].verdict == "pass"
    patterns = run_here(padded("own"))["own"].diagnosis.patterns
    assert patterns[-1] == "Only rows with padding are wrong, so look at how start is used."


@pytest.mark.parametrize(("seq", "context"), [(300, 0), (1, 1023)])
@pytest.mark.parametrize(
    "change",
    [lambda start: start - (start > 0).int(), lambda start: start + (start > 0).int(), lambda start: start.flip(0)],
    ids=["one more key", "one fewer", "another row's"],
)
def test_a_slightly_wrong_start_fails_at_the_cases_own_shape(padded, run_here, own_kernels, change, seq, context):
    own_kernels(attention=with_start(change))
    run = run_here(padded("own", seq=seq, context=context, dtype="bf16", trials="shape"))["own"]
    assert (run.verdict, run.failed_stage) == ("fail", "attention")


def test_task_verify_adds_starts_at_the_edges_of_tiles(padded, run_here, own_kernels):
    own_kernels(attention=with_start(lambda start: start.masked_fill(start == 64, 0)))
    assert run_here(padded("own"))["own"].verdict == "pass"
    assert "with start=0,1,63,64,65,128,130" in run_here(padded("own", thorough=True))["own"].reason


def test_task_verify_puts_nan_in_cached_padding(padded, run_here, own_kernels):
    def attention(q, k, v, causal, scale, *, start=None, length=None):
        return eager.attention(q, k, v, causal, scale, start=start, length=length) + 0 * v[:, :1]

    own_kernels(attention=attention)
    assert run_here(padded("own", seq=1, context=20))["own"].verdict == "pass"
    assert run_here(padded("own", seq=1, context=20, thorough=True))["own"].failed_stage == "attention"


@pytest.mark.parametrize("context", [0, 4])
@pytest.mark.parametrize("junk", [lambda out: torch.full_like(out, torch.nan), torch.randn_like], ids=["NaN", "noise"])
def test_padded_positions_may_hold_anything(padded, run_here, monkeypatch, junk, context):
    def attend(kernel, q, k, v, causal, scale, metadata):
        past = 0 if metadata.cache is None else metadata.cache.past[:, None]
        skipped = (past + torch.arange(q.shape[1]) < metadata.start[:, None])[:, :, None, None]
        k, v = (torch.where(skipped, junk(tensor), tensor) for tensor in (k, v))
        out = masking.attend(kernel, q, k, v, causal, scale, metadata)
        return torch.where(skipped, junk(out), out)

    monkeypatch.setattr("gpt2block.core.planner.attend", attend)
    run = run_here(padded("eager", context=context, thorough=True, timed=True))["eager"]
    assert (run.verdict, run.reason, run.notices) == ("pass", None, ())


def test_a_kernel_must_leave_start_alone(padded, run_here, own_kernels):
    def attention(q, k, v, causal, scale, *, start=None, length=None):
        out = eager.attention(q, k, v, causal, scale, start=start)
        start.zero_()
        return out

    own_kernels(attention=attention)
    assert "the kernel changed start" in run_here(padded("own"))["own"].reason


@pytest.mark.parametrize("context", [0, 7])
def test_every_timed_profiled_and_sanitized_call_is_padded(
    padded, run_here, serve_here, own_kernels, tmp_path, context
):
    seen = []
    own_kernels(attention=with_start(lambda start: seen.append(tuple(start.tolist())) or start))
    job = padded("own", context=context, trials="shape", timed=True, profile="torch")
    assert run_here(job)["own"].time
    count = len(seen)
    serve_here(ProfileRequest(job, tmp_path))
    assert len(seen) > count and set(seen) == {job.case.starts}
    seen.clear()
    serve_here(SanitizeRequest(job))
    assert seen[0] == job.case.starts and any(seen[-1])


def test_padding_goes_with_repacking(padded, run_here):
    job = padded("eager", timed=True, causal=False)
    assert run_here(replace(job, case=replace(job.case, repack=True)))["eager"].time


def test_what_takes_no_padding_is_unsupported(padded, run_here, own_impl, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def attention(q, k, v, causal, scale): return q\ndef block(x, weights, heads, eps, causal, scale): return x\n"
    )
    stage, whole = (locate(key, str(tmp_path / "mine.py")) for key in ("attention", "block"))
    own_impl(single_launch=True)
    variants = Variant("stage", "eager", {"attention": stage}), Variant("whole", whole)
    runs = run_here(padded(*variants, Variant("single", "own", launch="single"), padding=1e-9))
    assert [run.verdict for run in runs.values()] == ["unsupported"] * 3
    advice = "start=None", "padding=0", "launch=chain"
    assert all(text in run.reason for text, run in zip(advice, runs.values(), strict=True))


@pytest.mark.parametrize(("layer", "seq", "context"), [(2, 12, 0), (4, 3, 30)])
def test_real_gpt2_passes(padded, run_here, real_gpt2, layer, seq, context):  # noqa: F811
    job = padded("eager", seq=seq, context=context, dtype="bf16", model=replace(real_gpt2, layer=layer), timed=True)
    run = run_here(job)["eager"]
    assert run.time, run.reason


@pytest.mark.gpu
@pytest.mark.parametrize(("seq", "context", "padding"), [(300, 0, 0.3), (256, 0, 1e-9), (1, 1023, 0.6), (70, 30, 0.6)])
def test_every_implementation_is_verified_and_timed_on_a_card(padded, run_here, seq, context, padding):
    names = "fused", "libs", "cuda", "triton", "eager", "hf"
    job = padded(*names, seq=seq, context=context, padding=padding, model=GPT2, dtype="bf16", gpu=True)
    runs = run_here(replace(job, timed=True, thorough=True))
    assert {name: (run.reason, run.timing) for name, run in runs.items()} == dict.fromkeys(names, (None, "graph"))


@pytest.mark.gpu
def test_compile_gets_the_padding_on_a_card(padded, run_here):
    run = run_here(padded("compile", seq=128, model=GPT2, dtype="bf16", gpu=True, timed=True, trials="shape"))
    assert (run["compile"].reason, run["compile"].timing) == (None, "graph")


@pytest.mark.gpu
def test_a_kernel_that_ignores_start_fails_on_a_card(padded, run_here, own_kernels):
    own_kernels(attention=with_start(lambda start: None))
    job = padded("own", batch=8, seq=1024, padding=1e-9, model=GPT2, dtype="bf16", gpu=True, trials="shape")
    assert run_here(job)["own"].failed_stage == "attention"
