"""Measures Hugging Face's `generate` on this machine's card, in bf16: patched, stock, and stock under `torch.compile`.

    python benchmarks/generate.py > generate.csv
    python benchmarks/generate.py --model random --contenders patched
    python benchmarks/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --most-shortfall 0.25

`shortfall` is how far the worst greedy token's logit lies below the best, in fp32 on the same weights. Rounding alone
can pass the default limit: in bf16, stock SmolLM2's gap between its two best logits is off by up to 0.21.
"""

import argparse
import copy
import csv
import inspect
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, CompileConfig, GPT2Config, StaticCache

import gpt2block
from gpt2block.models.checkpoints.hub import PRETRAINED
from gpt2block.models.patching.generate import NO_GRAPHS, SLOW_LOOP
from gpt2block.models.patching.kernels import FALLING_BACK
from gpt2block.models.patching.requests import CACHE_KEYS
from gpt2block.models.whole_model import HFModel
from gpt2block.timing.timers import HostTimer

PROMPT, NEW_TOKENS = 128, 256
IMPL = "fused"
REPEATS = {"patched": 9, "stock": 3, "compiled": 3}
COMPILE = CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")
MOST_SHORTFALL = 0.1


@dataclass(frozen=True)
class Call:
    name: str
    batch: int
    sampling: dict[str, Any]


CALLS = (
    Call("Greedy", batch=1, sampling={}),
    Call("`do_sample=True, top_k=50, top_p=0.9`", batch=1, sampling={"do_sample": True, "top_k": 50, "top_p": 0.9}),
    Call("Batch of 8, padded on the left", batch=8, sampling={}),
)


def load(name: str) -> HFModel:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    torch.manual_seed(0)
    if name == "random":
        return AutoModelForCausalLM.from_config(GPT2Config(), dtype=torch.bfloat16).eval().cuda()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval().cuda()


def eos_of(model: HFModel) -> list[int]:
    return torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()


def prompt_of(model: HFModel, batch: int) -> dict[str, Tensor]:
    """As from a tokenizer. The first row has no padding, and the last is nearly half padding."""
    ids = torch.randint(model.config.vocab_size - 1, (batch, PROMPT), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(PROMPT) >= torch.arange(batch)[:, None] * PROMPT // (2 * batch)
    ids = ids.where(mask, eos_of(model)[0])
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def compiled_generate(model: HFModel) -> Callable[..., Tensor]:
    """With a static cache, `generate` compiles its step. A new cache would make it record the CUDA graph again."""
    keyword = next(key for key in CACHE_KEYS if key in inspect.signature(model.forward).parameters)
    caches = {call.batch: StaticCache(model.config, PROMPT + NEW_TOKENS) for call in CALLS}

    def generate(input_ids: Tensor, **options: Any) -> Tensor:
        cache = caches[len(input_ids)]
        cache.reset()
        return model.generate(input_ids, compile_config=COMPILE, **{keyword: cache}, **options)

    return generate


def generate_of(contender: str, stock: HFModel) -> Callable[..., Tensor]:
    model = copy.deepcopy(stock)
    if contender == "patched":
        gpt2block.patch(model, impl=IMPL)
    return compiled_generate(model) if contender == "compiled" else model.generate


@torch.no_grad()
def shortfall_of(texts: Tensor, mask: Tensor, exact: HFModel) -> float:
    gaps = []
    for text, length in zip(texts, mask.sum(1).tolist(), strict=True):
        logits = exact(text[None, PROMPT - length : -1], use_cache=False).logits[0, -NEW_TOKENS:]
        logits[:, eos_of(exact)] = -torch.inf  # as min_new_tokens does
        gaps.append(logits.amax(1) - logits.gather(1, text[PROMPT:, None])[:, 0])
    return float(torch.cat(gaps).max())


def measure(
    contender: str, generate: Callable[..., Tensor], call: Call, exact: HFModel, limit: float
) -> tuple[str, ...]:
    prompt = prompt_of(exact, call.batch)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": eos_of(exact)[0]}
    texts: list[Tensor] = []

    def run() -> None:
        texts.append(generate(**prompt, **options, **{"do_sample": False} | call.sampling))

    run()
    timer = HostTimer(run, call.batch * NEW_TOKENS, exact.device)
    timer.samples += [timer.measure() for _ in range(REPEATS[contender])]
    if any(text.shape != (call.batch, PROMPT + NEW_TOKENS) for text in texts):
        sys.exit(f"{call.name}: the {contender} model did not write {NEW_TOKENS} tokens, so it gets no figure.")
    speed = f"{1e6 / timer.median_us:.1f}"
    if call.sampling:
        return call.name, contender, speed, ""
    distinct = [texts[0], *(text for text in texts if not torch.equal(text, texts[0]))]
    shortfall = max(shortfall_of(text, prompt["attention_mask"], exact) for text in distinct)
    if contender == "patched" and not shortfall <= limit:  # Hugging Face's own logits are only bf16
        sys.exit(f"{call.name}: a patched token's logit is {shortfall:.3f} below the best, so it gets no figure.")
    return call.name, contender, speed, f"{shortfall:.3f}"


def report(stock: HFModel, contenders: list[str], limit: float = MOST_SHORTFALL) -> None:
    exact = copy.deepcopy(stock).float()
    write = csv.writer(sys.stdout).writerow
    write(("call", "contender", "tokens_per_s", "shortfall"))
    with warnings.catch_warnings():
        for fallback in (FALLING_BACK, SLOW_LOOP, NO_GRAPHS):
            warnings.filterwarnings("error", fallback)
        for contender in contenders:
            generate = generate_of(contender, stock)
            for call in CALLS:
                write(measure(contender, generate, call, exact, limit))
                sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=PRETRAINED, help="a name on the hub, a folder, or random")
    parser.add_argument("--contenders", nargs="+", choices=list(REPEATS), default=list(REPEATS))
    parser.add_argument("--most-shortfall", type=float, default=MOST_SHORTFALL, help="for a patched figure")
    options = parser.parse_args()
    report(load(options.model), options.contenders, options.most_shortfall)


if __name__ == "__main__":
    main()
