import time

import pytest
import torch

from gpt2block.impls import eager
from gpt2block.job import Architecture, Contender, Model, Peak
from gpt2block.timing import race
from gpt2block.timing.estimate import speed_up
from gpt2block.worker.contest import contest
from gpt2block.worker.messages import Doing, Settled

GPT2_SIZED = {"gpu": True, "dtype": "fp16", "seq": 256, "timed": True, "model": Model("random", Architecture())}


def test_every_passing_contender_and_span_gets_a_time(own_kernels, make_job, run_here):
    own_kernels(qkv=lambda x, w, b: x @ w)
    runs = run_here(make_job("own", "eager", "hf", timed=True))
    assert (runs["own"].time, runs["own"].timing) == (None, None)
    for run in (runs["eager"], runs["hf"]):
        assert run.timing == "cpu"
        assert len(run.time.samples_us) == race.ON_CPU.rounds
        assert all(span.time.median_us > 0 and span.rates.roofline_share is None for span in run.spans)


def test_contenders_take_turns_and_each_goes_first_in_turn(make_job):
    messages = []
    contest(make_job("eager", "hf", timed=True), messages.append)
    turns = [m.contender for m in messages if isinstance(m, Doing) and m.text == "Timing the block"]
    assert turns[:6] == ["eager", "hf", "hf", "eager", "eager", "hf"]


@pytest.mark.parametrize("phase", ["Timing the block", "Timing the stages"])
def test_a_kernel_that_is_wrong_only_while_it_is_timed_fails(phase, own_kernels, make_job):
    messages = []
    own_kernels(mlp=lambda x, *rest: x * 0 if messages[-1] == Doing(phase, "own") else eager.mlp(x, *rest))
    contest(make_job("own", timed=True), messages.append)
    (run,) = (message.run for message in messages if isinstance(message, Settled))
    assert (run.verdict, run.time) == ("fail", None)
    assert "timed calls" in run.reason


def test_a_time_under_the_roofline_is_an_error(make_job, run_here):
    run = run_here(make_job("eager", timed=True, peak=Peak(tflops=1e-12, gb_per_s=1)))["eager"]
    assert (run.verdict, run.time) == ("error", None)
    assert "escaped the timing" in run.reason


@pytest.mark.gpu
def test_device_time_ignores_the_host_and_plain_calls_do_not(own_kernels, make_job, run_here):
    def qkv(x, weight, bias):
        time.sleep(500e-6)
        return eager.qkv(x, weight, bias)

    own_kernels(qkv=qkv)
    runs = run_here(make_job("own", "eager", Contender("again", "eager"), **GPT2_SIZED))
    assert [run.timing for run in runs.values()] == ["graph"] * 3
    assert runs["own"].time.median_us == pytest.approx(runs["eager"].time.median_us, rel=0.1)
    assert runs["own"].plain_call.median_us > 500
    assert not speed_up(runs["eager"], runs["again"]).significant


@pytest.mark.gpu
def test_work_that_a_graph_does_not_capture_gets_no_time(own_kernels, make_job, run_here):
    def mlp(x, *rest):
        return torch.empty_like(x) if torch.cuda.is_current_stream_capturing() else eager.mlp(x, *rest)

    own_kernels(mlp=mlp)
    run = run_here(make_job("own", **GPT2_SIZED))["own"]
    assert (run.verdict, run.time) == ("fail", None)
    assert "current stream" in run.reason
