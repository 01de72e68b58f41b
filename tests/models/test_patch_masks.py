"""A patched model reads the caller's 2-D mask, and the 4-D one exists only for code that needs it."""

import contextlib
import copy
import warnings

import pytest
import torch
import transformers
from torch import nn

import gpt2block
from gpt2block.models.patching import kernels
from gpt2block.native.torch_private import TorchDispatchMode
from tests.models.test_patch import IDS, MASKS, assert_close, each_padding, new_model, pair, with_adapter, with_hook
from tests.models.test_patch_serving import GAPS, captured, compiled, on_gpus, wide_model

pytestmark = pytest.mark.filterwarnings("error:gpt2block is running")
LEFT = torch.tensor([[1] * 7, [0] + [1] * 6, [0] * 3 + [1] * 4])
CACHES = {
    "dynamic": lambda model: transformers.DynamicCache(),
    "static": lambda model: transformers.StaticCache(model.config, 12),
}
each_cache = pytest.mark.parametrize("new_cache", CACHES.values(), ids=CACHES)
each_attention = pytest.mark.parametrize("attention", ["sdpa", "eager"])


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class LargeMasks(TorchDispatchMode):
    """Notes each operation that gives a `(batch, 1, seq, keys)` tensor."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.dim() == 4 and out.shape[1] == 1 and min(out.shape[2:]) > 1:
            self.made.append(function)
        return out


@pytest.fixture
def lengths(monkeypatch):
    """The `start` and `length` of each block's call. The blocks do nothing, so that they make no mask of their own."""
    seen = []

    def note(block, x, kv, past, positions, layout):
        seen.append([None if counts is None else counts.tolist() for counts in (layout.start, layout.length)])
        return x.clone()

    monkeypatch.setattr(kernels, "in_order", note)
    return seen


def in_two_calls(model, cache, mask, width=None):
    """The logits of the tokens that see a key. `width` is that of the mask in both calls, with ones added."""
    masks = [mask[:, :end] if width is None else nn.functional.pad(mask, (0, width - 7), value=1) for end in (4, 7)]
    pieces = [model(ids, cache, attention_mask=m).logits for ids, m in zip(IDS.split([4, 3], 1), masks, strict=True)]
    return torch.cat(pieces, 1)[mask.cumsum(1) > 0]


@each_attention
@pytest.mark.parametrize("kind", ["GPT2Model", "GPT2LMHeadModel"])
@pytest.mark.parametrize("options", [{"use_cache": False}, {}, {"position_ids": torch.arange(7)[None] % 3}], ids=str)
def test_no_large_mask_is_built(kind, attention, options, lengths):
    ours, stock = pair(kind=kind, attn_implementation=attention)
    wanted = {"unpadded": [None, None], "left": [[0, 3, 6], None], "right": [None, [7, 4, 1]]}
    for name, mask in MASKS.items():
        with LargeMasks() as masks:
            ours(IDS, attention_mask=mask, output_hidden_states=True, **options)
        assert not masks.made and lengths[-2:] == [wanted[name]] * 2
    with LargeMasks() as masks:
        stock(IDS, attention_mask=LEFT, **options)
    assert masks.made


@each_cache
def test_no_large_mask_is_built_behind_a_cache(new_cache, lengths):
    ours = gpt2block.patch(new_model())
    with LargeMasks() as masks:
        in_two_calls(ours, new_cache(ours), LEFT)
    assert not masks.made and lengths == [[[0, 1, 3], None]] * 4


def test_a_trace_builds_no_large_mask():
    shapes = []

    def backend(graph, inputs):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        shapes.extend(value.shape for value in values if isinstance(value, torch.Tensor))
        return graph

    torch.compile(gpt2block.patch(new_model()), fullgraph=True, backend=backend)(IDS, attention_mask=LEFT)
    assert (3, 7, 32) in shapes and (3, 1, 7, 7) not in shapes


@each_padding
@each_cache
@pytest.mark.parametrize("width", [None, 6, 12, 15], ids=["exact", "short", "capacity", "long"])
def test_a_mask_of_any_width_behind_a_cache(new_cache, mask, width):
    ours, stock = pair()
    got, want = (in_two_calls(model, new_cache(model), mask, width) for model in (ours, stock))
    if width == 6:  # it hides the last key, which is the only one of the last token when padded on the left
        got, want = got[:-1], want[:-1]
    assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16])
@each_cache
def test_a_mask_of_any_type_is_left_as_it_is(dtype, new_cache):
    ours, stock = pair()
    mask = nn.functional.pad(LEFT, (0, 5), value=1).to(dtype)
    before = mask.clone()
    got, want = (m(IDS, new_cache(m), attention_mask=mask).logits[LEFT.bool()] for m in (ours, stock))
    assert_close(got, want)
    assert torch.equal(mask, before)


@pytest.mark.parametrize("shape", [(3, 6), (3, 8), (1, 7)], ids=str)
def test_a_mask_of_the_wrong_size_raises_what_hugging_face_does(shape):
    errors = []
    for model in pair():
        with pytest.raises(RuntimeError) as error, warnings.catch_warnings(action="ignore"):
            model(IDS, attention_mask=torch.ones(shape).triu(1), use_cache=False)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@each_attention
@each_cache
@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(("change", "reason"), [(with_hook, "has a hook"), (with_adapter, "is a Sequential")])
def test_one_block_falls_back_with_the_right_mask(change, reason, layer, new_cache, attention):
    ours, stock = pair(attn_implementation=attention)
    for model in (ours, stock):
        blocks = model.transformer.h
        blocks[0], blocks[layer] = blocks[layer], blocks[0]
        change(model)
        blocks[0], blocks[layer] = blocks[layer], blocks[0]
    for mask in (LEFT, MASKS["unpadded"], MASKS["right"]):
        with pytest.warns(UserWarning, match=reason) if mask is LEFT else contextlib.nullcontext():
            assert_close(*(in_two_calls(model, new_cache(model), mask) for model in (ours, stock)))


@each_attention
@each_cache
def test_gaps_fall_back_with_the_right_mask(new_cache, attention):
    ours, stock = pair(attn_implementation=attention)
    mask = GAPS * GAPS.flip(1)
    with pytest.warns(UserWarning, match="mask is not causal"):
        assert_close(*(in_two_calls(model, new_cache(model), mask) for model in (ours, stock)))


@pytest.mark.parametrize("gradients", [False, True])
def test_blocks_that_fall_back_share_one_mask(gradients, monkeypatch):
    ours, seen = gpt2block.patch(new_model()), []
    real = nn.functional.scaled_dot_product_attention

    def attend(*args, attn_mask, **options):
        seen.append(attn_mask)
        return real(*args, attn_mask=attn_mask, **options)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", attend)
    with torch.set_grad_enabled(gradients), pytest.warns(UserWarning, match="Hugging Face's own blocks"):
        ours(IDS, attention_mask=GAPS)
    assert seen[0].shape == (3, 1, 7, 7) and seen[0].data_ptr() == seen[1].data_ptr()


@pytest.mark.parametrize("how", ["plain", "traced", "checkpointed"])
def test_gradients_of_a_padded_batch(how):
    ours, stock = pair(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    if how == "checkpointed":
        ours.train().gradient_checkpointing_enable()
    with torch.enable_grad(), pytest.warns(UserWarning, match="no gradients"):
        for model in (compiled(ours) if how == "traced" else ours, stock):
            model(IDS, attention_mask=LEFT, use_cache=False).logits[LEFT.bool()].mean().backward()
    assert_close(*(model.transformer.h[0].ln_1.weight.grad for model in (ours, stock)))


def hook_on_a_block(body, seen):
    return body.h[1].register_forward_hook(lambda block, args, out: seen.append(args[2]))


def hook_on_the_model(body, seen):
    return body.register_forward_pre_hook(
        lambda model, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
    )


def global_hook(body, seen):
    return nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: seen.append(args[2]) if module is body.h[1] else None
    )


def own_forward(body, seen):
    real = body.h[1].forward
    body.h[1].forward = lambda *args, **kwargs: seen.append(args[2]) or real(*args, **kwargs)


def own_block(body, seen):
    class Skip(nn.Module):
        def forward(self, x, cache, mask, *args, **kwargs):
            seen.append(mask)
            return x

    body.h[1] = Skip()


def subclass(body, seen):
    class Model(transformers.GPT2Model):
        def forward(self, *args, **kwargs):
            seen.append(kwargs["attention_mask"])
            return super().forward(*args, **kwargs)

    body.__class__ = Model


@pytest.mark.parametrize("watch", [hook_on_a_block, hook_on_the_model, global_hook, own_forward, own_block, subclass])
def test_other_code_sees_the_mask_that_it_would_without_the_patch(watch):
    seen, outputs = [], []
    for model in pair():
        with watch(model.transformer, seen) or contextlib.nullcontext():
            outputs.append(model(IDS, attention_mask=LEFT).logits[LEFT.bool()])
    assert_close(*outputs)
    assert torch.equal(*seen)


def test_a_copy_builds_no_large_mask(lengths):
    ours = copy.deepcopy(gpt2block.patch(new_model()))
    with LargeMasks() as masks:
        ours(IDS, attention_mask=LEFT)
    assert not masks.made and len(lengths) == 2


@each_padding
@each_cache
def test_reading_on_the_device_as_in_a_graph(mask, new_cache, monkeypatch):
    monkeypatch.setattr(kernels, "is_capturing", lambda device: True)
    ours, stock = pair()
    for width in (None, 12):
        assert_close(*(in_two_calls(model, new_cache(model), mask, width) for model in (ours, stock)))
    gaps = torch.cat([GAPS[:1], LEFT[1:]])
    assert ours(IDS, attention_mask=gaps).logits.isnan().flatten(1).all(1).tolist() == [True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [None, 0, 4], ids=["no cache", "empty cache", "filled cache"])
def test_a_padded_pass_synchronises_once(cached):
    ours, ids, mask = gpt2block.patch(wide_model()), IDS.cuda(), LEFT.cuda()

    def synchronisations(mask):
        cache = None if cached is None else transformers.DynamicCache()
        if cached:
            ours(ids[:, :cached], cache)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                ours(ids[:, cached:], cache, attention_mask=mask, use_cache=cache is not None)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    synchronisations(mask)  # builds the kernels
    assert synchronisations(mask) == 1


@on_gpus
def test_the_two_masks_give_the_same_bits(impl):
    ours, ids = gpt2block.patch(wide_model(), impl), IDS.cuda()
    for mask in (LEFT, MASKS["right"]):
        large = (torch.ones(7, 7).tril().bool() & mask.bool()[:, None, None]).cuda()
        want, *others = (ours(ids, attention_mask=given)[0][mask.bool()] for given in (large, mask.cuda(), mask))
        assert all(torch.equal(got, want) for got in others)


@on_gpus
def test_a_graph_follows_its_mask_behind_a_static_cache(impl):
    ours, ids = gpt2block.patch(wide_model(), impl), IDS.cuda()
    in_graph, plain = (transformers.StaticCache(ours.config, 16) for _ in range(2))
    for cache in (in_graph, plain):
        ours(ids, cache)
    token, mask = ids[:, :1].clone(), torch.ones(3, 16, dtype=torch.int64, device="cuda")
    replay = captured(lambda: ours(token, in_graph, attention_mask=mask)[0])
    ours(token, plain, attention_mask=mask)
    for hidden in range(1, 4):
        mask[1, :hidden] = 0
        torch.testing.assert_close(replay(), ours(token, plain, attention_mask=mask)[0], atol=0.06, rtol=0.02)
