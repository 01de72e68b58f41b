"""Verifies a whole model against Hugging Face in float64, by the rule that verifies one block."""

import copy
import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.family import STEPS
from gpt2block.core.precision import Precision, torch_dtype
from gpt2block.models.from_hf import arguments_of, build_block
from gpt2block.models.patching import patch
from gpt2block.models.whole_model import HFModel, blocks_of, converted, load_model, load_vocabulary
from gpt2block.results.job import Announce, Job, Variant
from gpt2block.results.run import Check, Closeness, ModelCheck, Run
from gpt2block.verify import tolerance
from gpt2block.verify.quantised import Change, changes_for, dequantised, emulated
from gpt2block.verify.tolerance import ACTIVATIONS, finite
from gpt2block.verify.trials import Trial

PERPLEXITY_TOLERANCE = 3  # in units of the mean of Hugging Face's own errors in a token's loss, plus one rounding
TRIAL = "bundled text"


@torch.no_grad()
def check_model(variant: Variant, job: Job, device: torch.device, announce: Announce) -> Run:
    """Every block, the logits and the perplexity, on up to `case.seq` tokens of the bundled text.

    Raises Unsupported for a case that the variant does not cover.
    """
    model, case = job.model, job.case
    announce("Loading every block", None)
    whole = load_model(model, torch.Generator(device).manual_seed(job.seed), torch_dtype(case.dtype))
    length = min(case.seq, whole.config.max_position_embeddings)
    text = load_vocabulary(model, whole.config.vocab_size).bundled_text()[:length]
    if len(text) < 2 or not case.causal:
        raise UsageError("A whole model predicts each token from those before it. Use causal=true, and seq=2 or more.")
    tokens = torch.tensor([text], device=device)
    announce("Computing the float64 reference", None)
    exact, stock, hidden = reference_logits(whole, tokens, case.precision)
    unquantised = centred(whole(tokens, use_cache=False).logits) if case.precision.is_quantised else None
    blocks = []
    for source, state in zip(blocks_of(whole), hidden, strict=False):
        announce("Computing the float64 reference", None)
        trial = Trial(TRIAL, source, state.to(whole.dtype), ACTIVATIONS, case)
        wanted = trial.expect(STEPS).value_out
        announce(f"Verifying {variant.name}", variant.name)
        for change in changes_for(variant, case.precision):
            change(source)
        block = build_block(source, variant, case.matmul, causal=True)
        blocks.append(tolerance.compare(block(trial.x), wanted, trial.allowed, trial.name))
    announce(f"Verifying {variant.name}", variant.name)
    got = centred(patch(whole, **arguments_of(variant, case))(tokens, use_cache=False).logits)
    found = ModelCheck(
        tokens=len(text),
        blocks=tuple(blocks),
        logits=tolerance.compare(got, tolerance.answer(exact, stock, None, case.precision), ACTIVATIONS, TRIAL),
        perplexity=check_loss(losses(got, tokens), losses(stock, tokens), losses(exact, tokens), case.precision),
        ours=Closeness(finite(tolerance.rms((got - exact).flatten())), perplexity(got, tokens)),
        stock=Closeness(finite(tolerance.rms((stock - exact).flatten())), perplexity(stock, tokens)),
        exact_perplexity=perplexity(exact, tokens),
        unquantised_perplexity=None if unquantised is None else perplexity(unquantised, tokens),
    )
    worst = max((*blocks, found.logits, found.perplexity), key=lambda check: check.share)
    reason = first_fault(found)
    return Run(variant.name, "fail" if reason else "pass", reason, stages=block.stages, check=worst, all_layers=found)


def check_loss(got: Tensor, stock: Tensor, exact: Tensor, precision: Precision) -> Check:
    unit = (stock - exact).abs().nan_to_num(0, 0).mean() + precision.operand.rounding * exact.mean().clamp_min(1)
    return Check(TRIAL, "rms", finite((got.mean() - exact.mean()).abs() / unit), PERPLEXITY_TOLERANCE, "all tokens")


def first_fault(found: ModelCheck) -> str | None:
    named = {f"Block {layer}": check for layer, check in enumerate(found.blocks)} | {"Logits": found.logits}
    for name, check in named.items():
        if check.share > 1:
            return f"{name}: {tolerance.explain(check)}."
    if found.perplexity.share > 1:
        ours, exact = (value or math.inf for value in (found.ours.perplexity, found.exact_perplexity))
        return f"The perplexity is {ours:.6g}, and {exact:.6g} in float64."
    return None


@torch.no_grad()
def check_choices(whole: HFModel, prompt: Sequence[int], chosen: Sequence[int], precision: Precision) -> Check:
    """How far the worst greedy token is below the best one in float64. Rounding decides near ties either way."""
    tokens = torch.tensor([[*prompt, *chosen]], device=whole.device)
    exact, stock = (logits[:, -len(chosen) :] for logits in reference_logits(whole, tokens[:, :-1], precision)[:2])
    shortfall = exact.amax(-1) - exact.gather(-1, tokens[:, -len(chosen) :, None])[..., 0]
    units = (shortfall / tolerance.answer(exact, stock, None, precision).unit)[0]
    worst = int(units.argmax())
    return Check("generated text", "element", finite(units[worst]), ACTIVATIONS.rms, f"token {worst}")


def reference_logits(whole: HFModel, tokens: Tensor, precision: Precision) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """The logits in float64, those at the operands' precision, and the float64 input of each block."""
    exact = changed(whole, torch.float64, dequantised(precision))(tokens, use_cache=False, output_hidden_states=True)
    stock = changed(whole, torch_dtype(precision.stock.name), emulated(precision))(tokens, use_cache=False)
    return centred(exact.logits), centred(stock.logits), exact.hidden_states


def changed(whole: HFModel, dtype: torch.dtype, changes: Sequence[Change]) -> HFModel:
    """A copy. Only its blocks are quantised."""
    model = converted(copy.deepcopy(whole), dtype)
    for block, change in itertools.product(blocks_of(model), changes):
        change(block)
    return model


def centred(logits: Tensor) -> Tensor:
    """In fp32. GPT-2's logits share an offset near -100, which changes no probability but would widen the unit."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits - logits.mean(-1, keepdim=True)).float()


def losses(logits: Tensor, tokens: Tensor) -> Tensor:
    """The cross-entropy of each token but the first."""
    return F.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="none").double()


def perplexity(logits: Tensor, tokens: Tensor) -> float | None:
    return finite(losses(logits, tokens).mean().exp())
