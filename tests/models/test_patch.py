"""`patch` and `unpatch`, against the stock model. A warning fails a test that does not expect it."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
import transformers
from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import gpt2block
from gpt2block.core.block import Block
from gpt2block.impls import eager
from tests.impls.reference import new_hf_block

pytestmark = pytest.mark.filterwarnings("error:gpt2block is running")
IDS = torch.randint(1, 50, (3, 7), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(7) < torch.tensor([[7], [4], [1]])).long()
MASKS = {"unpadded": torch.ones_like(RIGHT), "left": RIGHT.flip(1), "right": RIGHT}
each_padding = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def new_model(kind="GPT2LMHeadModel", seed=0, **options):
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 50, "n_positions": 32, "initializer_range": 0.5}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, pad_token_id=0, **options)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = getattr(transformers, kind)(config).eval()
    for layer, block in enumerate(model.base_model.h):
        block.load_state_dict(new_hf_block(32, 2, seed=10 * seed + layer).state_dict(), strict=False)
    return model


def pair(impl=None, **options):
    return gpt2block.patch(new_model(**options), impl), new_model(**options)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The length of each input that reached our blocks."""
    seen, real = [], Block.forward
    monkeypatch.setattr(
        Block, "forward", lambda block, x, **keywords: seen.append(x.shape[1]) or real(block, x, **keywords)
    )
    return seen


def assert_falls_back(reason, run, ours, stock):
    with pytest.warns(UserWarning, match=reason) as caught:
        got, _ = run(ours), run(ours)
    assert sum("gpt2block" in str(warning.message) for warning in caught) == 1
    assert_close(got, run(stock))


@each_padding
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_forward(attention, use_cache, mask, calls):
    ours, stock = pair(attn_implementation=attention, scale_attn_by_inverse_layer_idx=True)
    got, want = (m(IDS, attention_mask=mask, use_cache=use_cache, output_hidden_states=True) for m in (ours, stock))
    sees_a_key = mask.cumsum(1) > 0
    for a, b in zip((got.logits, *got.hidden_states), (want.logits, *want.hidden_states), strict=True):
        assert_close(a[sees_a_key], b[sees_a_key])
    assert calls.count(7) == 2


@pytest.mark.parametrize(
    "kind",
    ["GPT2Model", "GPT2DoubleHeadsModel", *(f"GPT2For{task}Classification" for task in ("Sequence", "Token"))],
)
def test_every_model_built_on_gpt2(kind, calls):
    ours, stock = pair(kind=kind)
    assert_close(ours(IDS, attention_mask=RIGHT)[0], stock(IDS, attention_mask=RIGHT)[0])
    assert calls.count(7) == 2


@each_padding
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=["greedy", "sampling", "beams", "uncached", "static"],
)
def test_generate(options, mask):
    def generate(model):
        torch.manual_seed(0)
        return model.generate(IDS, attention_mask=mask, max_new_tokens=5, **options)

    ours, stock = pair()
    if options == {"use_cache": False} and mask is RIGHT:  # the padding is now in the middle of the input
        assert_falls_back("mask is not causal with padding at the ends", generate, ours, stock)
    else:
        assert torch.equal(generate(ours), generate(stock))


@pytest.mark.parametrize("impl", ["hf", "fused"])
def test_other_implementations_generate(impl):
    got, want = (m.generate(IDS[1:], attention_mask=MASKS["left"][1:], max_new_tokens=2) for m in pair(impl))
    assert torch.equal(got, want)


def test_assisted_generation_crops_the_cache():
    ours, stock = pair()
    got = ours.generate(IDS[:1], max_new_tokens=8, assistant_model=new_model(seed=1))
    assert torch.equal(got, stock.generate(IDS[:1], max_new_tokens=8))


def test_a_cache_passes_between_stock_and_patched_blocks():
    ours, stock = pair()
    cache = transformers.DynamicCache()
    pieces = [m(ids, cache).logits for m, ids in zip((ours, stock, ours), IDS.split([2, 2, 3], 1), strict=True)]
    assert_close(torch.cat(pieces, 1), stock(IDS).logits)


def test_saving_copying_and_pickling(tmp_path):
    ours, stock = pair("fused")
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.save_pretrained(tmp_path)
    torch.save(ours, file := io.BytesIO())
    copies = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(ours)]
    ours.load_state_dict(new_model(seed=1).state_dict())
    for model in (transformers.AutoModelForCausalLM.from_pretrained(tmp_path), *copies):
        assert_close(model(IDS[:1], use_cache=False).logits, stock(IDS[:1]).logits)
    assert_close(gpt2block.unpatch(copies[1])(IDS).logits, stock(IDS).logits)
    assert not copies[1].transformer._forward_pre_hooks and ours.transformer._forward_pre_hooks


CHANGES = {
    "load": lambda model: model.load_state_dict(new_model(seed=1).state_dict()),
    "assign": lambda model: model.load_state_dict(new_model(seed=1).state_dict(), assign=True),
    "to": lambda model: model.bfloat16().float(),
    "in_place": lambda model: model.transformer.h[1].ln_2.weight.mul_(2),
    "replace": lambda model: setattr(model.transformer.h[1].ln_2, "weight", nn.Parameter(torch.ones(32))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weights_are_repacked(change):
    ours, stock = pair("fused")
    change(ours), change(stock)
    assert_close(ours(IDS[:1], use_cache=False).logits, stock(IDS[:1]).logits)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        ours, stock = pair("fused")
        CHANGES["load"](ours), CHANGES["load"](stock)
        assert_close(ours(IDS[:1], use_cache=False).logits, stock(IDS[:1]).logits)


def test_gradients_take_the_stock_path():
    def gradient(model):
        model.zero_grad()
        with torch.enable_grad():
            model(IDS, labels=IDS).loss.backward()
        return model.transformer.h[0].attn.c_attn.weight.grad

    assert_falls_back("no gradients", gradient, *pair())


def test_attention_maps_take_the_stock_path_only_while_they_are_wanted(calls):
    ours, stock = pair(attn_implementation="eager")
    assert_falls_back("attention maps", lambda model: model(IDS, output_attentions=True).attentions, ours, stock)
    ours(IDS, use_cache=False)
    assert calls == [7, 7]


def test_cross_attention_takes_the_stock_path():
    encoded, models = torch.randn(3, 4, 32), pair(add_cross_attention=True)
    assert_falls_back("cross-attention", lambda model: model(IDS, encoder_hidden_states=encoded).logits, *models)


def with_hook(model):
    model.transformer.h[0].mlp.register_forward_hook(lambda module, args, out: out.clamp(-1, 1))


def with_adapter(model):
    attention = model.transformer.h[0].attn
    if not isinstance(attention.c_attn, nn.Sequential):
        attention.c_attn = nn.Sequential(attention.c_attn, nn.Tanh())


@pytest.mark.parametrize(
    ("reason", "change", "options"),
    [
        ("dropout", nn.Module.train, {}),
        ("float64", nn.Module.double, {}),
        ("has a hook", with_hook, {}),
        ("c_attn is a Sequential", with_adapter, {}),
        ("mask is not", id, {"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]] * 3)}),
        ("mask is not", id, {"attention_mask": torch.ones(3, 1, 7, 7, dtype=torch.bool)}),
        ("mask is not", id, {"attention_mask": torch.full((1, 1, 7, 7), -1.0).triu(1)}),
        ("mask is not", id, {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 3), "use_cache": False}),
        ("mask is not", id, {"is_causal": False}),
    ],
)
def test_what_else_takes_the_stock_path(reason, change, options):
    def run(model):
        change(model)
        torch.manual_seed(0)
        return model(IDS, **options).logits

    assert_falls_back(reason, run, *pair())


def test_autocast_and_a_lone_block_take_the_stock_path():
    assert_falls_back("autocast", torch.autocast("cpu")(lambda model: model(IDS).logits), *pair())
    assert_falls_back("outside model", lambda model: model.transformer.h[0](model.transformer.wte(IDS)), *pair())


def test_an_attention_without_lengths_runs_what_it_can(own_kernels, calls):
    own_kernels(attention=lambda q, k, v, causal, scale: eager.attention(q, k, v, causal, scale))
    ours, stock = gpt2block.patch(new_model(), attention="own"), new_model()
    assert_close(ours(IDS, use_cache=False).logits, stock(IDS).logits)
    assert calls == [7, 7]
    assert_falls_back("takes no sequence lengths", lambda model: model.generate(IDS[:1], max_new_tokens=3), ours, stock)


def test_unpatch_leaves_no_trace(calls):
    model, stock = new_model(), new_model()
    assert gpt2block.unpatch(gpt2block.unpatch(gpt2block.patch(gpt2block.patch(model), "hf"))) is model
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert torch.equal(model(IDS).logits, stock(IDS).logits)
    assert not calls and not model.transformer._forward_pre_hooks


def test_a_patched_block_is_freed_with_its_model():
    model = gpt2block.patch(new_model())
    block = weakref.ref(model.transformer.h[0])
    gc.disable()
    try:
        del model
        assert block() is None
    finally:
        gc.enable()


def test_a_refusal_says_what_to_do_and_changes_nothing():
    model = new_model()
    for wrong in (model.transformer.h[0], "gpt2"):
        with pytest.raises(ValueError, match="Expected a GPT2Model"):
            gpt2block.patch(wrong)
    with pytest.raises(ValueError, match="Did you mean impl=fused"):
        gpt2block.patch(model, "fuesd")
    with pytest.raises(ValueError, match="always causal"):
        gpt2block.patch(model, causal=False)
    model.transformer.h[1].double()
    with pytest.raises(ValueError, match="float64"):
        gpt2block.patch(model)
    model.transformer.h[1].forward = print
    with pytest.raises(ValueError, match="has its own"):
        gpt2block.patch(model)
    assert {type(block) for block in model.transformer.h} == {GPT2Block}


@pytest.fixture
def pretrained(real_gpt2):
    folder = real_gpt2.folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    return transformers.GPT2LMHeadModel.from_pretrained(folder), tokenizer


def test_pretrained_gpt2_says_the_same(pretrained):
    model, tokenizer = pretrained
    prompts = ["The capital of France is a city that", "Hello"]
    batches = [tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt") for side in ("left", "right")]
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")

    def texts():
        tokens = [model.generate(**batch, max_new_tokens=4).tolist() for batch in batches]
        return tokens, pipeline(prompts[0], max_new_tokens=4, do_sample=False)

    want = texts()
    gpt2block.patch(model)
    assert texts() == want


@pytest.mark.gpu
@each_padding
@pytest.mark.parametrize("impl", ["fused", "cuda", "triton", "libs"])
def test_generate_after_moving_to_a_gpu(impl, mask):
    ours, stock = pair()
    ours, stock = gpt2block.patch(ours.cuda(), impl), stock.cuda()
    got, want = (model.generate(IDS.cuda(), attention_mask=mask.cuda(), max_new_tokens=5) for model in (ours, stock))
    assert torch.equal(got, want)
