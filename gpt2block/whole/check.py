"""Judges a whole model against Hugging Face in float64, by the rule that judges one block."""

import copy
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.contract import STEPS, stock_dtype, torch_dtype
from gpt2block.job import Case, Contender, Model, Refusal
from gpt2block.patching import patch
from gpt2block.result import Check, Closeness, ModelCheck, Run
from gpt2block.verdict import rule
from gpt2block.verdict.bench import Announce, build
from gpt2block.verdict.trials import Trial
from gpt2block.whole.load import HFModel, load_model, load_vocabulary

PERPLEXITY_ALLOWANCE = 3  # in units of the mean of Hugging Face's own errors in a token's loss, plus one rounding


@torch.no_grad()
def check_model(
    model: Model,
    contender: Contender,
    case: Case,
    generator: torch.Generator,
    announce: Announce = lambda doing, contender: None,
) -> Run:
    """Every block, the logits and the perplexity, on up to `case.seq` tokens of the bundled text.

    Runs on the generator's device. Raises Unsupported for a case that the contender does not cover.
    """
    announce("Loading every block", None)
    whole = load_model(model, generator).to(torch_dtype(case.dtype))
    text = load_vocabulary(model, whole.config.vocab_size).bundled_text()[: min(case.seq, whole.config.n_positions)]
    if len(text) < 2 or not case.causal:
        raise Refusal("A whole model predicts each token from those before it. Use causal=true, and seq=2 or more.")
    tokens = torch.tensor([text], device=generator.device)
    announce("Computing the float64 reference", None)
    exact, own, hidden = reference_logits(whole, tokens, case.matmul)
    blocks, doing = [], f"Verifying {contender.name}"
    for source, state in zip(whole.transformer.h, hidden, strict=False):
        announce("Computing the float64 reference", None)
        trial = Trial("bundled text", source, state.to(whole.dtype), rule.ACTIVATIONS, case)
        wanted = trial.expect(STEPS).value_out
        announce(doing, contender)
        block = build(contender, source, case)
        blocks.append(rule.compare(block(trial.x), wanted, trial.allowance, trial.name))
    announce(doing, contender)
    got = centred(patch(whole, **contender.options(case.matmul))(tokens, use_cache=False).logits)

    losses = [F.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="none").double() for logits in (got, own, exact)]
    got_loss, own_loss, exact_loss = (loss.mean().item() for loss in losses)
    unit = (losses[1] - losses[2]).abs().nan_to_num(0, 0).mean().item() + rule.U[case.matmul] * max(exact_loss, 1)
    found = ModelCheck(
        len(text),
        tuple(blocks),
        rule.compare(got, rule.answer(exact, own, None, case.matmul), rule.ACTIVATIONS, "bundled text"),
        Check("bundled text", "rms", finite(abs(got_loss - exact_loss) / unit), PERPLEXITY_ALLOWANCE, "all tokens"),
        Closeness(finite(rule.rms((got - exact).flatten()).item()), perplexity(got_loss)),
        Closeness(finite(rule.rms((own - exact).flatten()).item()), perplexity(own_loss)),
        perplexity(exact_loss),
    )
    worst = max((*blocks, found.logits, found.perplexity), key=lambda check: check.share)
    reason = first_fault(found)
    return Run(contender.name, "fail" if reason else "pass", reason, None, block.stages, worst, all_layers=found)


def first_fault(found: ModelCheck) -> str | None:
    named = {f"Block {layer}": check for layer, check in enumerate(found.blocks)} | {"Logits": found.logits}
    for name, check in named.items():
        if check.share > 1:
            return f"{name}: {rule.explain(check)}."
    if found.perplexity.share > 1:
        ours, exact = (value or math.inf for value in (found.ours.perplexity, found.exact_perplexity))
        return f"The perplexity is {ours:.6g}, and {exact:.6g} in float64."
    return None


@torch.no_grad()
def check_choices(whole: HFModel, prompt: Sequence[int], chosen: Sequence[int], matmul: str) -> Check:
    """How far the worst greedy token is below the best one in float64. Rounding decides near ties either way."""
    tokens = torch.tensor([[*prompt, *chosen]], device=whole.device)
    exact, own = (logits[:, -len(chosen) :] for logits in reference_logits(whole, tokens[:, :-1], matmul)[:2])
    shortfall = exact.amax(-1) - exact.gather(-1, tokens[:, -len(chosen) :, None])[..., 0]
    units = (shortfall / rule.answer(exact, own, None, matmul).unit)[0]
    worst = int(units.argmax())
    error = finite(float(units[worst]))
    return Check("generated text", "element", error, rule.ACTIVATIONS.rms, f"token {worst}")


def reference_logits(whole: HFModel, tokens: Tensor, matmul: str) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """The logits in float64, those at the operands' precision, and the float64 input of each block."""
    exact = copy.deepcopy(whole).double()(tokens, use_cache=False, output_hidden_states=True)
    own = copy.deepcopy(whole).to(torch_dtype(stock_dtype(matmul)))(tokens, use_cache=False)
    return centred(exact.logits), centred(own.logits), exact.hidden_states


def centred(logits: Tensor) -> Tensor:
    """In fp32. GPT-2's logits share an offset near -100, which changes no probability but would widen the unit."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits - logits.mean(-1, keepdim=True)).float()


def perplexity(loss: float) -> float | None:
    return finite(torch.tensor(loss, dtype=torch.float64).exp().item())  # math.exp would raise where this is infinite


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
