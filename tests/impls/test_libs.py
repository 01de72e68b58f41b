"""The Triton kernels between the library calls of `libs`. On a CPU they are interpreted, around PyTorch's attention."""

import dataclasses

import pytest
import torch

from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.spec import AttentionMetadata, ForwardContext
from gpt2block.impls import _cudnn, _glue, libs
from gpt2block.native.triton_launch import meta_tensor
from tests.impls.cases import Case, cases, each
from tests.impls.masked import by_definition, check_call, counts, new_cache, same_bits
from tests.impls.reference import assert_right, hf_block, spec_of

BOTH = cases("cpu", "libs", "fp16") + cases("cuda", "libs", "bf16", "fp16")
LIBS = Case("libs", "bf16", "bf16", "cuda")


@pytest.mark.parametrize("unfilled", [0.0, 60_000.0, torch.inf, torch.nan])
@pytest.mark.parametrize(("holder", "group"), [(0, 1), (1, 3)], ids=["keys", "values of grouped heads"])
@each(BOTH)
def test_decode_hides_unfilled_positions_and_leaves_them_as_they_were(case, holder, group, unfilled):
    capacity, past, roomy = 200, [0, 63, 64, 198, 199, 200, -1], 5
    q, new = case.normal(len(past), 1, 2 * group, 40, seed=2), case.normal(len(past), 1, 2, 2, 40).unbind(2)
    whole = case.normal(2, len(past), 2, capacity + 2, 40, seed=1)
    kv = whole[:, :, :, 1:-1]
    for row, filled in enumerate(past[:roomy]):
        kv[:, row, :, filled:] = 0
        kv[holder, row, 1, -1, 39] = unfilled
    want = whole.clone()
    for row, filled in enumerate(past[:roomy]):
        want[:, row, :, 1 + filled] = torch.stack(new)[:, row, 0]

    got = _cudnn.decode(q, *new, 0.2, DenseCache(*kv, counts(case, past)))
    assert same_bits(whole, want) and got[roomy:].isnan().all()
    k, v = want[:, :roomy, :, 1:-1].repeat_interleave(group, 2).transpose(2, 3)
    ends = [filled + 1 for filled in past[:roomy]]
    assert_right(got[:roomy], by_definition, (q[:roomy], k, v, True, 0.2, past[:roomy], [0] * roomy, ends), case.matmul)


@pytest.mark.gpu
@pytest.mark.parametrize(("past", "capacity"), [([0], 4096), ([700], 1025), ([1, 0], 2), ([5, 1023] * 16, 1024)])
def test_decode_where_the_mask_hides_whole_kv_splits(past, capacity):
    check_call(LIBS, 1, past, capacity)


@pytest.mark.hopper
@pytest.mark.parametrize(("params", "library"), [({}, "cudnn"), ({"backend": "flash"}, "pytorch_flash")])
def test_decode_runs_on_cudnn_unless_flash_is_asked_for(params, library):
    block = LIBS.build(LIBS.source(), params={"attention": params})
    x, kv, past = LIBS.normal(1, 1, 768), new_cache(LIBS, [1023], 1024), counts(LIBS, [1023])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        block(x, kv=kv, past=past)
        torch.cuda.synchronize()
    assert any(library in event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA)


@each(cases("cpu", "libs", "fp32") + cases("cuda", "libs", "fp32"))
def test_weights_are_converted_as_pytorch_does_and_only_if_need_be(case):
    tensors = case.normal(70, 64).T, case.normal(1), case.normal(2, _glue.CONVERT_BLOCK)
    for got, tensor in zip(_glue.converted(*tensors, torch.float16), tensors, strict=True):
        assert torch.equal(got, tensor.half())
    assert all(got is tensor for got, tensor in zip(_glue.converted(*tensors, torch.float32), tensors, strict=True))


def test_the_kernels_around_decode_compile_for_hopper():
    spec = dataclasses.replace(spec_of(hf_block(128, 2, "bf16")), arch=90)
    context = ForwardContext(2, 1, AttentionMetadata(DenseCache.allocate(meta_tensor(spec), 2, 100, spec)))
    assert [k.name for k in libs.triton_kernels("attention", spec, context)] == ["append_and_mask", "restore_cache"]
