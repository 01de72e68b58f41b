"""The verdict and the timing of a block with a cache."""

from dataclasses import replace

import pytest
import torch

from gpt2block.core import masking
from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.family import STEPS
from gpt2block.core.impl import StageFunction
from gpt2block.core.planner import bind
from gpt2block.core.spec import Span, chain
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.impls import eager
from gpt2block.results.job import Model, Variant
from gpt2block.timing import benchmark
from gpt2block.user_kernels.files import locate
from gpt2block.verify.reference import Reference
from gpt2block.verify.trials import prepare
from gpt2block.worker.benchmark import BenchmarkRequest
from gpt2block.worker.messages import Progress
from gpt2block.worker.session import serve

TINY, GPT2 = Model("random", GPT2Architecture(32, 2)), Model("random", GPT2Architecture())


@pytest.fixture
def decode(make_job):
    def make(*variants, context=1023, seq=1, model=TINY, **changes):
        job = make_job(*variants, seq=seq, model=model, **changes)
        return replace(job, case=replace(job.case, context=context))

    return make


@pytest.fixture
def one_launch(own_impl):
    """`own` as a whole block with the given attention."""

    def register(attention):
        def fuse(steps, weights, spec):
            kernels = eager.layernorm, eager.qkv, attention, eager.proj, eager.layernorm, eager.mlp
            functions = [StageFunction(kernel, takes_matmul=False) for kernel in kernels]
            run = chain([bind(step, function, weights, spec) for step, function in zip(STEPS, functions, strict=True)])
            return Span(STEPS, "own", run, takes_metadata=True)

        own_impl(fuse=fuse)

    return register


def shifted(first, last):
    def attention(q, k, v, causal, scale, *, start=None, length=None):
        wrong = length > 100  # so that the short probe cannot tell
        return eager.attention(q, k, v, causal, scale, start=first * wrong, length=length + last * wrong)

    return attention


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_with_a_cache_is_the_end_of_the_plain_one(decode, make_job, causal):
    decoded, plain = (
        prepare(job, torch.device("cpu")).activations
        for job in (decode("eager", context=9, seq=3, batch=2), make_job("eager", seq=12, batch=2, model=TINY))
    )
    exact = Reference(plain.source, torch.float64, causal)
    cached = decoded.cached
    got = exact.run(STEPS, decoded.x, decoded.x, (cached.k, cached.v), cached.past)[0]
    torch.testing.assert_close(got, exact.run(STEPS, plain.x, plain.x)[0][:, 9:])


@pytest.mark.parametrize(("seq", "dtype", "causal"), [(1, "bf16", True), (4, "fp32", True), (3, "fp16", False)])
def test_honest_blocks_pass_every_trial(decode, run_here, seq, dtype, causal):
    runs = run_here(decode("eager", "hf", context=70, seq=seq, dtype=dtype, causal=causal, thorough=True))
    assert [(run.verdict, run.reason) for run in runs.values()] == [("pass", None)] * 2


@pytest.mark.parametrize(("first", "last"), [(0, -1), (0, 1), (1, 0)])
def test_one_key_too_few_or_too_many_shows_in_the_whole_block(decode, run_here, one_launch, first, last):
    one_launch(shifted(first, last))
    run = run_here(decode("own", dtype="bf16"))["own"]
    assert (run.verdict, run.check.trial) == ("fail", "probe")
    assert run.check.share > 3


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda k, v, past: k[:, :, 3].add_(1), "changed the cached keys at row 0, position 3"),
        (lambda k, v, past: v[:, :, -1].zero_(), "changed the cached values at row 0, position 25"),
        (lambda k, v, past: v[:, :, 20].neg_(), "new keys and values in the cache are wrong"),
        (lambda k, v, past: past.add_(1), "changed past"),
    ],
)
def test_a_right_output_with_a_wrong_cache_fails(decode, run_here, monkeypatch, damage, reason):
    def attend(kernel, q, k, v, causal, scale, metadata):
        out = masking.attend(kernel, q, k, v, causal, scale, metadata)
        damage(metadata.cache.k, metadata.cache.v, metadata.cache.past)
        return out

    monkeypatch.setattr("gpt2block.core.planner.attend", attend)
    run = run_here(decode("eager", context=20))["eager"]
    assert (run.verdict, run.failed_stage) == ("fail", "attention")
    assert reason in run.reason


def masks_without_cleaning(q, k, v, causal, scale, *, start=None, length=None):
    return eager.attention(q, k, v, causal, scale, length=length) + 0 * v.sum(1, keepdim=True)


def takes_the_first_length(q, k, v, causal, scale, *, start=None, length=None):
    return eager.attention(q, k, v, causal, scale, length=length[:1].expand(len(q)))


@pytest.mark.parametrize("attention", [masks_without_cleaning, takes_the_first_length])
def test_task_verify_adds_nan_beyond_the_keys_and_uneven_rows(decode, run_here, own_kernels, attention):
    own_kernels(attention=attention)
    assert run_here(decode("own", context=20))["own"].verdict == "pass"
    assert run_here(decode("own", context=20, thorough=True))["own"].failed_stage == "attention"


def test_a_row_without_room_must_give_nan(decode, run_here, monkeypatch):
    monkeypatch.setattr(masking, "fill_nan", lambda out, overflows: out)
    assert "no room in the cache" in run_here(decode("eager", context=20, thorough=True))["eager"].reason


def test_every_copy_has_a_cache_and_the_timed_calls_must_write_it(decode, monkeypatch):
    messages, timed = [], set()
    real_append = DenseCache.append

    def append(cache, k, v):
        filled = real_append(cache, k, v)
        if messages[-1] == Progress("Timing the block", "eager"):
            timed.add(cache.k.data_ptr())
            cache.k[:, :, 0] = cache.k[:, :, 0].nextafter(torch.tensor(torch.inf))
        return filled

    monkeypatch.setattr(DenseCache, "append", append)
    monkeypatch.setattr(benchmark, "copies", lambda job, steps: 3)
    request = BenchmarkRequest(decode("eager", context=5, timed=True))
    serve(request, messages.append)
    run = request.runs["eager"]
    assert len(timed) == 3 and run.time is None
    assert run.reason.startswith("In the timed calls of the block, the kernel changed the cached keys")


def test_files_without_lengths_are_unsupported_with_advice_that_works(decode, run_here, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def attention(q, k, v, causal, scale): return q\ndef block(x, weights, heads, eps, causal, scale): return x\n"
    )
    stage, whole = (locate(key, str(tmp_path / "mine.py")) for key in ("attention", "block"))
    runs = run_here(decode(Variant("stage", "eager", {"attention": stage}), Variant("whole", whole), context=5))
    assert [run.verdict for run in runs.values()] == ["unsupported"] * 2
    assert "attention=eager" in runs["stage"].reason
    assert "context=0" in runs["whole"].reason and "attention=eager" not in runs["whole"].reason


@pytest.mark.gpu
@pytest.mark.parametrize(("seq", "context"), [(1, 1023), (70, 300)])
def test_every_implementation_is_verified_and_timed_on_a_card(decode, run_here, seq, context):
    names = "fused", "libs", "cuda", "triton", "eager", "hf"
    job = decode(*names, context=context, seq=seq, batch=2, model=GPT2, dtype="bf16", gpu=True)
    runs = run_here(replace(job, timed=True, thorough=True))
    assert {name: (run.reason, run.timing) for name, run in runs.items()} == dict.fromkeys(names, (None, "graph"))


@pytest.mark.hopper
def test_fused_has_rows_for_its_parts_only_as_a_chain(decode, run_here):
    runs = run_here(decode("fused", Variant("single", "fused", launch="single"), model=GPT2, dtype="bf16", gpu=True))
    assert [span.steps for span in runs["single"].spans] == [STEPS]
    assert [span.ran_by for span in runs["fused"].spans] == ["fused"] * 4
