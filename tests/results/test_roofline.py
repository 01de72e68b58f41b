import pytest

from gpt2block.core.family import STEPS
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.results.job import Case, Model, Peak
from gpt2block.results.roofline import work

PREFILL = Case(1, 1024, True, "bf16", "bf16")
GPT2 = Model("random", GPT2Architecture())


def test_a_gpt2_block():
    block = work(STEPS, PREFILL, GPT2)
    assert block.flops == 24 * 1024 * 768**2 + 2 * 1024 * 1025 * 768
    assert block.weight_bytes == 2 * 7_087_872
    assert block.activation_bytes == 2 * 2 * 1024 * 768


def test_the_steps_add_up_to_the_block():
    block, steps = work(STEPS, PREFILL, GPT2), [work([step], PREFILL, GPT2) for step in STEPS]
    assert (sum(s.flops for s in steps), sum(s.weight_bytes for s in steps)) == (block.flops, block.weight_bytes)
    assert [s.activation_bytes // (2 * 1024 * 768) for s in steps] == [2, 4, 4, 3, 2, 3]


def test_long_inputs_are_bound_by_arithmetic_and_short_ones_by_memory():
    peak = Peak(tflops=1000, gb_per_s=3000)
    long, short = work(STEPS, PREFILL, GPT2), work(STEPS, Case(1, 16, True, "bf16", "bf16"), GPT2)
    assert long.roofline_us(peak) == pytest.approx(long.flops / 1e9)
    assert short.roofline_us(peak) == pytest.approx(short.bytes / 3e6)
    assert short.floor_us(peak) < short.roofline_us(peak)
