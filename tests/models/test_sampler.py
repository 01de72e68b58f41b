"""The sampler's kernels against its PyTorch twin, and both against the distribution that Hugging Face defines."""

import functools

import pytest
import torch
import transformers as hf

from gpt2block.core.precision import find_precision
from gpt2block.core.spec import Spec
from gpt2block.models.checkpoints import locate
from gpt2block.models.generation import sampler, sampler_kernels
from gpt2block.models.generation.request import Request, Sampling
from gpt2block.models.generation.sampler import Head, State, candidates_for
from gpt2block.native.triton_launch import cross_compile, launch

either_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
each_kernel = pytest.mark.parametrize("batch", [1, 3], ids=["gemv", "gemm"])
with_kernels = functools.partial(sampler_kernels.advance, launch=launch)
SAMPLINGS = {
    "greedy": Sampling(),
    "penalty": Sampling(penalty=1e3, unpenalised=1),
    "top_k": Sampling(temperature=0.7, top_k=64, is_random=True),
    "top_p": Sampling(temperature=1.5, top_k=50, top_p=0.6, is_random=True),
    "top_p_0": Sampling(top_k=5, top_p=0.0, is_random=True),
    "whole_vocabulary": Sampling(temperature=2.0, top_p=0.9, is_random=True),
}


def new_head(vocabulary, width, batch, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (vocabulary, width), (6, width), (width,), (width,), (vocabulary, width), (batch, width)
    *weights, hidden = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    weights[-1] *= width**-0.5
    return Head(*weights, 1e-5, len(weights[1])), hidden


def logits_of(hidden, head):
    return sampler.normalised(hidden, head).float() @ head.words.float().T


def advanced(advance, hidden, head, sampling, eos=(), steps=1):
    """The prompt is each row's three best tokens, of which the first is padding."""
    state = State.allocate(head, len(hidden), 6)
    prompt = logits_of(hidden, head).topk(3).indices
    state.begin(Request(prompt, torch.ones(len(hidden)), 6, eos, 7, sampling))
    generator = torch.Generator(hidden.device).manual_seed(0)
    for _ in range(steps):
        state.noise.exponential_(generator=generator)
        advance(hidden, head, state, candidates_for(sampling, len(head.words)))
    return state


def assert_same(got, want):
    assert [name for name, a, b in zip(State._fields, got, want, strict=True) if not torch.equal(a, b)] == []


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
@each_kernel
@either_device
def test_the_kernels_take_the_tokens_that_pytorch_does(device, batch, sampling):
    head, hidden = new_head(150, 520, batch, device)
    assert_same(*(advanced(way, hidden, head, sampling, steps=2) for way in (with_kernels, sampler.advance)))


@each_kernel
@either_device
def test_a_row_that_has_ended_gets_padding_and_a_ban_ends_at_its_column(device, batch):
    head, hidden = new_head(75, 40, batch, device)
    best, second = logits_of(hidden, head)[0].topk(2).indices.tolist()
    sampling = Sampling(earliest={best: 4})
    got, want = (advanced(way, hidden, head, sampling, (best,), steps=3) for way in (with_kernels, sampler.advance))
    assert_same(got, want)
    assert got.tokens[0, 3:].tolist() == [second, best, 7]


@pytest.mark.parametrize("best", [[0], [74], [40, 41, 70]], ids=["first", "last", "tied"])
@each_kernel
@either_device
def test_a_tie_goes_to_the_lowest_token(device, batch, best):
    head, hidden = new_head(75, 520, batch, device, torch.float16)
    head.words[best] = sampler.normalised(hidden, head)[0]
    assert advanced(with_kernels, hidden, head, Sampling()).tokens[0, 3] == best[0]


@either_device
def test_the_shortlist_is_right_where_most_groups_are_left_out(device):
    head, hidden = new_head(400, 4100, 1, device)  # a group is two words
    sampling = Sampling(temperature=50.0, top_k=64, is_random=True)
    assert_same(*(advanced(way, hidden, head, sampling, steps=2) for way in (with_kernels, sampler.advance)))


@either_device
def test_a_shortlist_among_equal_scores_has_the_lowest_tokens(device):
    head, hidden = new_head(400, 4100, 1, device)
    head.words[:] = 0
    head.words[399] = sampler.normalised(hidden, head)[0] / 4100
    sampling = Sampling(temperature=50.0, top_k=64, is_random=True)
    drawn = advanced(with_kernels, hidden, head, sampling, steps=3).tokens[0, 3:].tolist()
    assert len(set(drawn)) > 1 and set(drawn) <= {*range(63), 399}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in the interpreter
@each_kernel
@either_device
def test_scores_below_zero_or_nan_give_no_token_past_the_vocabulary(device, batch):
    head, hidden = new_head(75, 40, batch, device)
    head.words.abs_()
    head.norm_bias.fill_(-50)  # every logit is below the zero of a row past the end
    assert_same(*(advanced(way, hidden, head, Sampling()) for way in (with_kernels, sampler.advance)))
    for way in (with_kernels, sampler.advance):
        assert advanced(way, hidden * torch.nan, head, Sampling()).tokens[0, 3] == 0
        assert advanced(way, hidden * torch.nan, head, SAMPLINGS["top_k"]).tokens[0, 3] == sampler.UNDRAWABLE


@pytest.mark.parametrize("name", ["top_k", "top_p", "whole_vocabulary"])
@either_device
def test_draws_have_hugging_faces_distribution(device, name):
    draws, sampling = 20_000, SAMPLINGS[name]
    head, hidden = new_head(150, 40, 1, device)
    scores = hf.TemperatureLogitsWarper(sampling.temperature)(None, logits_of(hidden, head))
    scores = hf.TopPLogitsWarper(sampling.top_p)(None, hf.TopKLogitsWarper(sampling.top_k or 150)(None, scores))
    expected = draws * scores[0].softmax(0)
    state = advanced(with_kernels if device == "cuda" else sampler.advance, hidden.repeat(draws, 1), head, sampling)
    counts, possible = state.tokens[:, 3].bincount(minlength=150), expected > 0
    assert 5 < possible.sum() < 150 and counts[~possible].sum() == 0
    chi_squared, freedom = ((counts - expected) ** 2 / expected)[possible].sum(), possible.sum() - 1
    assert chi_squared < freedom + 5 * (2 * freedom).sqrt()


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
@pytest.mark.parametrize(("batch", "width"), [(1, 768), (1, 1600), (8, 768), (70, 1024)])
def test_gpt2s_vocabulary(batch, width, sampling):
    head, hidden = new_head(50257, width, batch, "cuda")
    assert_same(*(advanced(way, hidden, head, sampling, steps=2) for way in (with_kernels, sampler.advance)))


@pytest.mark.parametrize(("batch", "candidates"), [(1, sampler.GREEDY), (8, sampler.SHORTLIST)])
def test_the_kernels_compile_for_hopper_with_wide_loads(batch, candidates):
    words, row = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((50257, 768), (768,)))
    head, model = Head(words, words, row, row, words, 1e-5, len(words)), locate.random_model(768, None)
    spec = Spec(**vars(model.hparams), family=model.family, precision=find_precision("bf16"), causal=True, arch=90)
    with cross_compile(spec) as kernels:
        with_kernels(words[:batch], head, State.allocate(head, batch, 64), candidates)
    assert [kernel.name for kernel in kernels] == ["score_by_gemv" if batch == 1 else "score_by_gemm", "append_token"]
    assert ("ld.global.v4" if batch == 1 else "cp.async.cg") in kernels[0].asm["ptx"]
