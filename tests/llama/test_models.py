"""Whole Llama and Qwen models: checkpoints, `patch` and `generate`."""

import copy
import inspect
import json
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gpt2block
from gpt2block.cli.main import main
from gpt2block.core.errors import UsageError
from gpt2block.models.blocks import read_block
from gpt2block.models.checkpoints import locate
from gpt2block.models.patching.requests import CACHE_KEYS
from gpt2block.models.whole_model import load_model
from tests.llama.layers import QWEN3, SMOL, TINY, new_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_kind = pytest.mark.parametrize("shape", TINY, ids=str)


def padded_prompts(device="cpu"):
    ids = torch.randint(3, 97, (3, 11), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(11) >= torch.tensor([0, 4, 9])[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


@pytest.fixture(scope="module")
def smollm2():
    try:
        return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).eval()
    except OSError:
        pytest.skip(f"needs {SMOLLM2} from the hub")


@pytest.mark.parametrize("sharded", [False, True])
@each_kind
def test_a_saved_model_is_read_whole(shape, sharded, tmp_path):
    saved = new_model(shape, layers=3, tie_word_embeddings=sharded)
    saved.save_pretrained(tmp_path, max_shard_size="60KB" if sharded else "1GB")
    loaded = load_model(locate.named(str(tmp_path), None), torch.Generator())
    ids = padded_prompts()["input_ids"]
    assert torch.equal(loaded(ids).logits, saved(ids).logits)


def test_one_layer_needs_no_later_shard(tmp_path):
    saved = new_model(TINY[0], layers=4)
    saved.save_pretrained(tmp_path, max_shard_size="60KB")
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in set(places.values()) - {file for key, file in places.items() if "layers.1." in key}:
        (tmp_path / shard).unlink()
    model = locate.named(str(tmp_path), 1, whole=False)
    block = read_block(locate.open_checkpoint(model), model, 1, torch.device("cpu"))
    assert torch.equal(block.mlp.up_proj.weight, saved.model.layers[1].mlp.up_proj.weight)


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 2}, "k_proj"),
    ],
)
def test_a_config_that_is_not_supported_or_does_not_fit_is_refused_by_name(entries, said, tmp_path):
    new_model(TINY[1]).save_pretrained(tmp_path)
    (file := tmp_path / "config.json").write_text(json.dumps(json.loads(file.read_text()) | entries))
    with pytest.raises(UsageError, match=said):
        load_model(locate.named(str(tmp_path), None), torch.Generator())


def test_a_config_from_before_transformers_5_keeps_its_rope(tmp_path):
    (saved := new_model(TINY[0])).save_pretrained(tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    file.write_text(json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))
    loaded = load_model(locate.named(str(tmp_path), None), torch.Generator())
    assert torch.equal(loaded.model.rotary_emb.inv_freq, saved.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("model_type", ["mistral", "qwen3_moe", "gemma"])
def test_another_architecture_is_never_patched(model_type):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(model_type, num_hidden_layers=1, vocab_size=9, moe_intermediate_size=8, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    for call, given in ((gpt2block.patch, model), (gpt2block.from_hf, model.model.layers[0])):
        with pytest.raises(ValueError, match=f"{type(given).__name__}|{model_type}"):
            call(given)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "top_k": 20, "top_p": 0.9}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@each_kind
def test_a_patched_model_writes_stocks_text_behind_padding(shape, device, sampling):
    stock = new_model(shape, layers=2, device=device)
    texts = []
    for model in (stock, gpt2block.patch(copy.deepcopy(stock))):
        torch.manual_seed(0)
        texts.append(model.generate(**padded_prompts(device), max_new_tokens=12, **sampling))
    assert torch.equal(*texts)


@each_kind
def test_a_patched_forward_takes_position_ids_and_continues_a_cache(shape):
    stock, prompts = new_model(shape, layers=2), padded_prompts()
    valid = prompts["attention_mask"].bool()
    logits, keyword = [], next(key for key in CACHE_KEYS if key in inspect.signature(stock.forward).parameters)
    for model in (stock, pickle.loads(pickle.dumps(gpt2block.patch(copy.deepcopy(stock))))):
        first = model(**prompts, position_ids=(valid.cumsum(1) - 1).clamp(0))
        mask = torch.cat([valid, valid[:, -2:]], 1).long()
        second = model(prompts["input_ids"][:, -2:], attention_mask=mask, **{keyword: first.past_key_values})
        logits.append(torch.cat([first.logits[valid], second.logits.flatten(0, 1)]))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_unpatch_gives_the_stock_model_back():
    model, ids = new_model(TINY[2], layers=2), padded_prompts()["input_ids"][:1]
    keys, before = list(model.state_dict()), model(ids).logits
    assert list(gpt2block.patch(model).state_dict()) == keys
    assert torch.equal(gpt2block.unpatch(model)(ids).logits, before)


@pytest.mark.hopper
@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("shape", [SMOL, QWEN3], ids=str)
def test_the_fused_loop_chooses_tokens_that_are_best_in_fp32(shape, keep_weights):
    model, prompts = new_model(shape, layers=2, dtype="bf16", device="cuda"), padded_prompts("cuda")
    exact = copy.deepcopy(model).float()
    gpt2block.patch(model, "fused", keep_weights=keep_weights)
    for text, length in zip(model.generate(**prompts, max_new_tokens=40, eos_token_id=None), (11, 7, 2), strict=True):
        logits = exact(text[None, 11 - length : -1]).logits[0, -40:]
        assert (logits.amax(1) - logits.gather(1, text[11:, None])[:, 0]).max() < 0.1


def test_real_smollm2_writes_stocks_text(smollm2):
    prompt = AutoTokenizer.from_pretrained(SMOLLM2)("The capital of France is", return_tensors="pt")
    stock = smollm2.generate(**prompt, max_new_tokens=12)
    assert torch.equal(gpt2block.patch(copy.deepcopy(smollm2)).generate(**prompt, max_new_tokens=12), stock)


def test_real_smollm2_passes_the_verdict_in_every_layer(smollm2, tmp_path):
    assert main(f"task=verify model={SMOLLM2} layer=all seq=32 vs=none out={tmp_path}".split()) == 0
