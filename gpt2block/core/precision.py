"""Number formats, and the pairs of them that a block runs in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Self

from gpt2block.core.errors import Unsupported, UsageError, require_choice
from gpt2block.core.family import BLOCK

if TYPE_CHECKING:
    import torch

WITH_LINEAR_LAYERS = ("qkv", "proj", "mlp", BLOCK)


class Format(NamedTuple):
    name: str  # as in dtype= and matmul=. In upper case behind GPT2_, it is the macro of gpt2block.h
    torch_name: str  # of the type that holds it
    bytes: float
    rounding: float  # the relative error that the verdict counts as one unit
    peak: str  # which of a card's peak rates its GEMMs can reach


BF16 = Format("bf16", torch_name="bfloat16", bytes=2, rounding=2**-8, peak="half")
FP16 = Format("fp16", torch_name="float16", bytes=2, rounding=2**-9, peak="half")
FP32 = Format("fp32", torch_name="float32", bytes=4, rounding=2**-18, peak="fp32")
TF32 = Format("tf32", torch_name="float32", bytes=4, rounding=2**-9, peak="tf32")
# Hugging Face's own error is taken with its activations rounded to FP8, so a unit needs little beside that.
FP8 = Format("fp8", torch_name="float8_e4m3fn", bytes=1, rounding=2**-6, peak="fp8")
INT4 = "int4"  # names the operand of weights=int4. Only the weights are quantised, and products are in the storage type
INT4_BYTES = (4 + 32 / 128) / 8  # with each group's scale and zero point


def has_linear_layers(names: Iterable[str]) -> bool:
    """Of some steps, stages or fusions."""
    return any(part in WITH_LINEAR_LAYERS for name in names for part in name.split("+"))


class Precision(NamedTuple):
    storage: Format  # of the weights, the activations and the cache
    operand: Format  # what GEMMs multiply. They accumulate in fp32
    stock: Format  # the type in which Hugging Face's own error is taken, to set the tolerance

    @property
    def is_quantised(self) -> bool:
        return self.is_fp8 or self.is_int4

    @property
    def is_fp8(self) -> bool:
        return self.operand == FP8

    @property
    def is_int4(self) -> bool:
        return self.operand.name == INT4

    def of(self, names: Iterable[str]) -> Self:
        """That of some steps, stages or fusions. Only linear layers are quantised."""
        if self.is_quantised and not has_linear_layers(names):
            return self._replace(operand=self.storage)
        return self

    @property
    def setting(self) -> str:
        """The operand type, as it is typed."""
        return f"{'weights' if self.is_int4 else 'matmul'}={self.operand.name}"

    def __str__(self) -> str:
        return self.storage.name if self.operand == self.storage else f"{self.storage.name} with {self.setting}"


FLOAT_PRECISIONS = (
    Precision(storage=BF16, operand=BF16, stock=BF16),
    Precision(storage=FP16, operand=FP16, stock=FP16),
    Precision(storage=FP32, operand=FP32, stock=FP32),
    Precision(storage=FP32, operand=TF32, stock=FP16),  # TF32 has fp16's mantissa
    Precision(storage=FP32, operand=FP16, stock=FP16),
)
FP8_PRECISIONS = (Precision(storage=BF16, operand=FP8, stock=BF16), Precision(storage=FP16, operand=FP8, stock=FP16))
INT4_PRECISIONS = tuple(Precision(each, each._replace(name=INT4, bytes=INT4_BYTES), each) for each in (BF16, FP16))
# An implementation runs only those that it declares.
PRECISIONS = [*FLOAT_PRECISIONS, *FP8_PRECISIONS, *INT4_PRECISIONS]


def matmuls(dtype: str) -> list[str]:
    """The operand types that go with a storage type."""
    require_choice("dtype", dtype, dict.fromkeys(known.storage.name for known in PRECISIONS))
    return [known.operand.name for known in PRECISIONS if known.storage.name == dtype and not known.is_int4]


def operand_of(matmul: str | None, weights: str | None) -> str | None:
    """The one operand type that the user's two keys name."""
    if matmul == INT4:
        raise UsageError("int4 is a format of the weights alone. Use weights=int4 in place of matmul=int4.")
    if weights is None:
        return matmul
    require_choice("weights", weights, [INT4], "or leave it out")
    if matmul is not None:
        raise UsageError(
            f"weights=int4 multiplies in the storage type, so it does not go with matmul={matmul}. Leave one out."
        )
    return weights


def find_precision(dtype: str, matmul: str | None = None) -> Precision:
    for known in PRECISIONS:
        if known.storage.name == dtype and known.operand.name == (matmul or dtype):
            return known
    choices = ", ".join(matmuls(dtype))
    if matmul == INT4:
        raise UsageError(f"weights=int4 does not go with dtype={dtype}. Use dtype=bf16 or dtype=fp16.")
    others = " or ".join(f"dtype={known.storage.name}" for known in PRECISIONS if known.operand.name == matmul)
    if not others:
        raise UsageError(f"matmul={matmul} is not known. Choose from {choices}.")
    raise UsageError(f"matmul={matmul} does not go with dtype={dtype}. Choose from {choices}, or use {others}.")


def torch_dtype(name: str) -> torch.dtype:
    """The type that holds a format."""
    import torch

    formats = {known.operand.name: known.operand for known in PRECISIONS if not known.is_int4}
    require_choice("matmul", name, formats)
    return getattr(torch, formats[name].torch_name)


def dtype_name(dtype: torch.dtype) -> str:
    names = {f"torch.{known.storage.torch_name}": known.storage.name for known in PRECISIONS}
    if str(dtype) not in names:
        raise Unsupported(f"gpt2block runs in {', '.join(names)}, not {dtype}. Convert the model with .to().")
    return names[str(dtype)]
