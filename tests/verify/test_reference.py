import pytest
import torch

from gpt2block.core.family import STEPS
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.models.blocks import attention_mask, random_block, random_input
from gpt2block.results.job import Model
from gpt2block.verify import reference
from gpt2block.verify.reference import Reference


@pytest.fixture
def block_and_input():
    model, generator = Model("random", GPT2Architecture(64, 2)), torch.Generator().manual_seed(0)
    return random_block(model, generator, output_gain=1), random_input(model, 5, 9, generator)


@pytest.mark.parametrize("causal", [True, False])
def test_the_last_token_reaches_earlier_ones_only_without_the_mask(causal, block_and_input):
    block, x = block_and_input
    changed = torch.cat([x[:, :-1], -x[:, -1:]], dim=1)
    before, after = (Reference(block, torch.float64, causal).run(STEPS, y, y)[0][:, :-1] for y in (x, changed))
    assert torch.equal(before, after) == causal


@pytest.mark.parametrize("cut", range(1, len(STEPS)))
def test_the_steps_add_up_to_the_block(cut, block_and_input):
    block, x = block_and_input
    exact = Reference(block, torch.float64, causal=True)
    torch.testing.assert_close(exact.run(STEPS[cut:], *exact.run(STEPS[:cut], x, x)), exact.run(STEPS, x, x))


def test_chunks_give_the_same_answer(block_and_input, monkeypatch):
    block, x = block_and_input
    exact = Reference(block, torch.float64, causal=True)
    at_once = exact.run(STEPS[:3], x, x)
    monkeypatch.setattr(reference, "TOKENS_AT_ONCE", 18)
    torch.testing.assert_close(exact.run(STEPS[:3], x, x), at_once)


@pytest.mark.parametrize("causal", [True, False])
def test_bands_of_queries_give_the_stock_blocks_answer(causal, block_and_input, monkeypatch):
    block, x = block_and_input
    monkeypatch.setattr(reference, "SCORES_AT_ONCE", 5 * 2 * 9 * 4)
    banded = Reference(block, torch.float64, causal).run(STEPS, x, x)[0]
    stock = block.double()(x.double(), attention_mask=attention_mask(x.double(), causal))
    torch.testing.assert_close(banded, stock.float())


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "seq"), [(32, 1024), (1, 16384)])
def test_large_cases_fit_in_a_few_gigabytes(batch, seq, make_job, run_here):
    job = make_job("eager", gpu=True, dtype="bf16", batch=batch, seq=seq, model=Model("random", GPT2Architecture()))
    torch.cuda.reset_peak_memory_stats()
    assert run_here(job)["eager"].verdict == "pass"
    assert torch.cuda.max_memory_allocated() < 10e9
