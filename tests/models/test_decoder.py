"""The decoder against Hugging Face's `generate`, and its two kernels against their PyTorch twin."""

import pytest
import torch

from gpt2block.core.precision import find_precision
from gpt2block.core.spec import Spec
from gpt2block.models import decoder_kernels
from gpt2block.models.checkpoints import locate
from gpt2block.models.decoder import STEPS_AT_ONCE, Decoder, Head, State, advance
from gpt2block.models.whole_model import load_model
from gpt2block.native.triton_launch import cross_compile, launch
from gpt2block.verify.model import check_choices

either_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def generated(decoder, prompt, count):
    return [token for tokens in decoder.stream(prompt, count) for token in tokens]


@either_device
def test_texts_up_to_the_last_position_are_hugging_faces(whole, device):
    decoder = Decoder(whole.to(device), 48)
    for prompt, count in (([3, 1, 4, 1, 5], 43), ([9], 1), ([2, 7], STEPS_AT_ONCE + 1)):
        want = whole.generate(torch.tensor([prompt], device=device), max_new_tokens=count)[0, len(prompt) :].tolist()
        assert generated(decoder, prompt, count) == want
    assert len(set(want)) > 3  # or a wrong position could go unseen


def test_a_text_that_does_not_fit_is_refused(whole):
    with pytest.raises(ValueError, match="2 to 48 tokens, not 49"):
        Decoder(whole, 49)
    for prompt, count in (([], 1), ([1], 0), ([1, 2], 3)):
        with pytest.raises(ValueError, match="4 in all"):
            generated(Decoder(whole, 4), prompt, count)


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["fused", "cuda", "triton", "libs", "eager", "hf"])
def test_a_full_size_model_in_bf16(impl):
    whole = load_model(locate.random_model(768, None), torch.Generator("cuda").manual_seed(0)).bfloat16()
    prompt = list(range(1000, 1128))
    chosen = generated(Decoder(whole, 168, impl=impl), prompt, 40)
    assert check_choices(whole, prompt, chosen, find_precision("bf16")).share <= 1


def new_head(vocabulary, width, dtype, device):
    generator = torch.Generator().manual_seed(0)
    shapes = (vocabulary, width), (4, width), (width,), (width,), (width,)
    *weights, hidden = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    return Head(*weights, 1e-5), hidden


def new_state(hidden, past):
    tokens = hidden.new_full((4,), -1, dtype=torch.int64)
    return State(tokens, hidden.new_full((1,), past, dtype=torch.int32), hidden.new_zeros(1, 1, len(hidden)))


@pytest.mark.parametrize("best", [[0], [74], [40, 41, 70]], ids=["first", "last", "tied"])
@pytest.mark.parametrize("past", [1, 3], ids=["with_room", "full"])
@either_device
def test_the_kernels_take_the_token_that_pytorch_does(device, past, best):
    weights, hidden = new_head(75, 520, torch.float16, device)
    weights.words[best] = torch.nn.functional.layer_norm(hidden, (520,), weights.norm_weight, weights.norm_bias)
    got, want = new_state(hidden, past), new_state(hidden, past)
    decoder_kernels.advance(hidden, weights, got, launch)
    advance(hidden, weights, want)
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))
    assert (got.past.item(), got.tokens[min(past + 1, 3)].item()) == (past + 1, best[0])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@either_device
def test_the_token_is_in_the_vocabulary_whatever_the_logits(device):
    weights, hidden = new_head(75, 520, torch.float32, device)
    weights.words.abs_()
    weights.norm_bias.fill_(-50)  # every logit is below the zero of a row past the end
    got, want = new_state(hidden, 0), new_state(hidden, 0)
    decoder_kernels.advance(hidden, weights, got, launch)
    advance(hidden, weights, want)
    assert torch.equal(got.tokens, want.tokens)
    decoder_kernels.advance(hidden * torch.nan, weights, got, launch)
    assert 0 <= got.tokens[2] < 75


def test_the_kernels_compile_for_hopper_with_wide_loads():
    words, row = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((50257, 768), (768,)))
    model = locate.random_model(768, None)
    spec = Spec(**vars(model.hparams), family=model.family, precision=find_precision("bf16"), causal=True, arch=90)
    with cross_compile(spec) as kernels:
        decoder_kernels.advance(row, Head(words, words, row, row, 1e-5), new_state(row, 0), launch)
    assert [kernel.name for kernel in kernels] == ["best_of_words", "take_best"]
    assert "ld.global.v4" in kernels[0].asm["ptx"]
