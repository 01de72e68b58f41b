"""Loading a whole model, and the verdict on it."""

import json
import math

import pytest
import torch
import transformers

from gpt2block.core.errors import UsageError
from gpt2block.core.precision import find_precision
from gpt2block.impls import eager
from gpt2block.models.checkpoints import locate
from gpt2block.models.whole_model import load_model, load_vocabulary
from gpt2block.results.job import Case, Job, Variant
from gpt2block.verify.model import check_choices, check_model


def checked(model, impl="eager", dtype="fp32", matmul=None, seq=24, device="cpu", **swaps):
    case = Case(1, seq, True, dtype, matmul or dtype)
    job = Job(variants=(Variant(impl, impl, swaps),), case=case, model=model, device=None, seed=0, timeout=60)
    return check_model(job.variants[0], job, torch.device(device), announce=lambda doing, variant: None)


def test_a_checkpoint_gives_hugging_faces_own_perplexity(folder):
    model = locate.named(str(folder), None)
    tokens = torch.tensor([load_vocabulary(model, 300).bundled_text()[:48]])
    loss = transformers.GPT2LMHeadModel.from_pretrained(folder)(tokens, labels=tokens).loss.item()
    run = checked(model, seq=1024)
    found = run.all_layers
    assert run.reason is None and len(found.blocks) == 2
    for perplexity in (found.ours.perplexity, found.stock.perplexity, found.exact_perplexity):
        assert perplexity == pytest.approx(math.exp(loss), rel=1e-5)


@pytest.mark.parametrize(
    ("impl", "dtype", "matmul"), [("eager", "bf16", None), ("hf", "fp32", "fp16"), ("fused", "fp16", None)]
)
def test_an_honest_model_passes(small_random, impl, dtype, matmul):
    run = checked(small_random, impl, dtype, matmul)
    assert run.reason is None
    assert 0 < run.all_layers.ours.logits_error < 2 * run.all_layers.stock.logits_error


@pytest.mark.parametrize(
    ("faulty_call", "fault", "reason"),
    [
        (1, 0.01, "Block 1: the rms error"),
        (2, 0.01, "Logits: the rms error"),
        (3, torch.nan, "Logits: the output is NaN"),
    ],
)
def test_the_first_fault_is_named(small_random, own_kernels, faulty_call, fault, reason):
    calls = iter(range(4))  # each block alone, and then both in the model

    def proj(x, weight, bias, residual):
        return eager.proj(x, weight, bias * (1 + fault) if next(calls) == faulty_call else bias, residual)

    own_kernels(proj=proj)
    assert checked(small_random, proj="own").reason.startswith(reason)


def test_a_token_that_is_not_the_best_fails(whole):
    prompt = [5, 6, 7]
    chosen = whole.generate(torch.tensor([prompt]), max_new_tokens=6)[0, 3:].tolist()
    assert check_choices(whole, prompt, chosen, find_precision("fp32")).error == 0
    chosen[-1] += 1
    check = check_choices(whole, prompt, chosen, find_precision("fp32"))
    assert check.share > 1 and check.where == "token 5"


def test_what_cannot_be_checked_is_refused(folder, small_random):
    with pytest.raises(UsageError, match="seq=2 or more"):
        checked(small_random, seq=1)
    config = json.loads((folder / "config.json").read_text())
    for change, message in (({"tie_word_embeddings": False}, "tie_word"), ({"n_layer": 3}, r"no tensor h\.2")):
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UsageError, match=message):
            load_model(locate.named(str(folder), None), torch.Generator())


@pytest.mark.gpu
def test_fused_is_as_close_to_float64_as_stock_bf16():
    run = checked(locate.pretrained_or_random(None), "fused", "bf16", seq=1024, device="cuda")
    assert run.reason is None
    assert run.all_layers.ours.logits_error <= 1.1 * run.all_layers.stock.logits_error
