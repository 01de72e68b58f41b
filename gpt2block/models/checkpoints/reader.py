"""Reads GPT-2 checkpoints, which come in many forms: under any prefix, transposed, without biases, or as one block."""

import re
from collections.abc import Iterable
from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.models.checkpoints.files import Stored, open_file, some, weight_files
from gpt2block.models.checkpoints.tensors import TensorReader

WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # anywhere in a key
LINEAR = r"(?:attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)"
PARAMETER = rf"(?:ln_1|ln_2|{LINEAR})\.(?:weight|bias)"
MASKS = r"attn\.(?:bias|masked_bias)"  # the causal mask, which older code saves with the weights
BLOCK_KEY = re.compile(rf"((?:[^.]*\.)*?)(h\.\d+\.)?{PARAMETER}")
EMBEDDINGS = ("wte.weight", "wpe.weight")


class CheckpointReader(TensorReader):
    ties_head = True

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        contents = [open_file(file) for file in weight_files(name, path)]
        self.model_args = next((part.model_args for part in contents if part.model_args), None)
        tensors = unwrapped(name, (item for part in contents for item in part.tensors.items()))
        prefix, self.is_one_block = find_blocks(name, list(tensors))
        start = "h.0." if self.is_one_block else ""
        self._tensors = {start + k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        self.has_embeddings = any(key in self._tensors for key in EMBEDDINGS)
        self._refuse_foreign_tensors()

        parameters = [key for key in self._tensors if BLOCK_KEY.fullmatch(key)]
        self.layers = sorted({int(key.split(".")[1]) for key in parameters})
        self.has_biases = any(key.endswith(".bias") for key in parameters)
        # The square c_proj fits either layout, so c_attn decides for every matrix.
        key = f"h.{self.layers[0]}.attn.c_attn.weight"
        shape = self._stored(key).shape
        if len(shape) != 2 or not 0 < 3 * min(shape) == max(shape):
            raise UsageError(
                f"model={name} has {key} of shape {shape}, and GPT-2's is (width, 3 × width) or its transpose. "
                "Give a GPT-2 checkpoint."
            )
        self.width = min(shape)
        self._out_in = shape[0] > shape[1]  # as nn.Linear keeps a matrix

    @property
    def inner(self) -> int:
        return self._checked(f"h.{self.layers[0]}.mlp.c_fc.weight", (self.width, None))[1]

    def _is_transposed(self, key: str) -> bool:
        return self._out_in and re.search(rf"{LINEAR}\.weight$", key) is not None

    def _refuse_foreign_tensors(self) -> None:
        """Task heads are harmless, but without wte and wpe an unknown tensor may be another model's embeddings."""
        outside = r"(?!h\.).*" if self.has_embeddings else r"(?:ln_f|lm_head)\.\w+"
        known = re.compile(rf"h\.\d+\.(?:{PARAMETER}|{MASKS})|{outside}")
        if foreign := [key for key in self._tensors if not known.fullmatch(key)]:
            raise UsageError(
                f"model={self.name} has {some(foreign)}, which GPT-2 does not have. "
                "Give a plain GPT-2 checkpoint, with any adapters merged into it."
            )


def unwrapped(name: str, tensors: Iterable[tuple[str, Stored]]) -> dict[str, Stored]:
    plain: dict[str, Stored] = {}
    for saved, stored in tensors:
        key = ".".join(part for part in saved.split(".") if part not in WRAPPERS)
        if key in plain:
            raise UsageError(f"model={name} has {key} twice. Give the weights of one model.")
        plain[key] = stored
    return plain


def find_blocks(name: str, keys: list[str]) -> tuple[str, bool]:
    """What comes before GPT-2's own names, and whether they are those of a bare `GPT2Block`."""
    found = sorted({(match[1], not match[2]) for key in keys if (match := BLOCK_KEY.fullmatch(key))})
    if not found:
        raise UsageError(
            f"model={name} is not GPT-2: it holds {some(keys) or 'no named tensors'}, "
            "and nothing like h.0.attn.c_attn.weight. Give a GPT-2 checkpoint, or model=random."
        )
    if len(found) > 1:
        places = some([f"{prefix}*" for prefix, _ in found])
        raise UsageError(f"model={name} has blocks under {places}. Save one GPT-2 alone, with its blocks under h.*.")
    return found[0]
