"""A precision, a cache layout, a family or an architecture that is in no table is an error, never a default."""

import pytest
import torch

from gpt2block.core.arch import find_arch
from gpt2block.core.errors import UsageError
from gpt2block.core.kv_cache import CACHES, find_cache
from gpt2block.core.precision import PRECISIONS, dtype_name, find_precision, torch_dtype
from gpt2block.families import FAMILIES, find_family


@pytest.mark.parametrize(
    ("find", "arguments", "message"),
    [
        (find_precision, ["fp4"], r"dtype=fp4 is not known\..*Choose from bf16, fp16, fp32"),
        (find_precision, ["tf32"], "dtype=tf32 is not known"),
        (find_precision, ["fp32", "fp4"], r"matmul=fp4 is not known\. Choose from fp32, tf32, fp16"),
        (find_precision, ["bf16", "tf32"], r"matmul=tf32 does not go with dtype=bf16\..*or use dtype=fp32"),
        (torch_dtype, ["fp4"], "matmul=fp4 is not known"),
        (dtype_name, [torch.int8], r"not torch\.int8"),
        (find_cache, ["ring"], r"cache=ring is not known\. Choose from dense"),
        (find_family, ["bert"], r"family=bert is not known\. Choose from gpt2"),
        (find_arch, [61], "The limits of sm_61 are not known"),
    ],
)
def test_an_unknown_name_is_an_error(find, arguments, message):
    with pytest.raises(UsageError, match=message):
        find(*arguments)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_a_precision_is_found_by_its_names(precision):
    assert find_precision(precision.storage.name, precision.operand.name) == precision
    storage = torch_dtype(precision.storage.name)
    assert storage.itemsize == precision.storage.bytes
    assert dtype_name(storage) == precision.storage.name


def test_caches_and_families_are_listed_under_their_own_names():
    assert [find_cache(layout).layout for layout in CACHES] == list(CACHES)
    assert [find_family(name).name for name in FAMILIES] == list(FAMILIES)
