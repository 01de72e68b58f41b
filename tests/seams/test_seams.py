"""A new family, precision, cache, card or implementation takes one file and one line, and no other edit."""

import ast
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import pytest
import torch

import gpt2block
from gpt2block.core import arch, kv_cache, precision, registry
from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.family import STAGES, STEPS
from gpt2block.core.impl import StageFunction
from gpt2block.impls import eager
from gpt2block.models.checkpoints.locate import random_model
from gpt2block.results import roofline
from gpt2block.user_kernels.load import load
from tests.impls.reference import new_hf_block


@pytest.fixture
def register(monkeypatch):
    """Stands for a file in `impls/` that exports `impl`, and for its line in the registry."""

    def add(impl):
        module = ModuleType(f"{registry.PACKAGE}.{impl.name}")
        module.IMPL = impl
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setitem(registry.IMPLS, impl.name, registry.Registration("for a test"))

    yield add
    load.cache_clear()


def test_the_harness_names_no_second_family():
    root = Path(gpt2block.__file__).parent
    folders = "cli", "models", "profiling", "report", "results", "tasks", "timing", "verify", "worker"
    trees = (ast.parse(file.read_bytes()) for folder in folders for file in (root / folder).rglob("*.py"))
    words = {getattr(node, field, "") for tree in trees for node in ast.walk(tree) for field in ("id", "name", "value")}
    assert not words & {"llama", "qwen2", "qwen3"}


def test_a_family_is_costed_by_its_signatures_and_refused_without_kernels(register, make_job, run_here):
    register(replace(eager.IMPL, name="new"))
    job = make_job("new", seq=9, model=random_model(48, 4, "llama", kv_heads=2, head_dim=16, inner=80))
    assert "no kernels for llama blocks" in run_here(job)["new"].reason
    matrices = 48 * (64 + 32 + 32) + 64 * 48 + 3 * 48 * 80
    work = roofline.work(STEPS, job.case, job.model)
    assert (work.flops, work.weight_bytes) == (2 * 9 * matrices + 4 * 45 * 64, 4 * (matrices + 2 * 48 + 8))


def test_a_new_precision_runs_where_it_is_declared(register, make_job, run_here):
    def qkv(x, weight, bias, matmul):
        operand = precision.torch_dtype(matmul)
        return x.to(operand).float() @ weight.to(operand).float() + bias

    new = precision.Precision(storage=precision.FP32, operand=precision.BF16, stock=precision.BF16)
    register(
        replace(eager.IMPL, name="new", precisions=[new], functions={**eager.IMPL.functions, "qkv": StageFunction(qkv)})
    )
    precision.PRECISIONS.append(new)
    try:
        job = make_job("new", "eager", matmul="bf16")
        runs = run_here(job)
        assert roofline.work(["proj"], job.case, job.model).weight_bytes == 2 * (128 * 128 + 128)
    finally:
        precision.PRECISIONS.remove(new)
    assert runs["new"].verdict == "pass", runs["new"].reason
    assert (runs["eager"].verdict, "fp32 with matmul=bf16" in runs["eager"].reason) == ("unsupported", True)


@dataclass
class InterleavedCache(DenseCache):
    """Keys and values side by side in one tensor, which a block's call gets as `pool=`."""

    layout = "interleaved"
    keywords = ("pool", "past")
    pool: torch.Tensor = None

    @classmethod
    def allocate(cls, like, batch, capacity, hparams):
        pool = like.new_zeros(batch, capacity, 2, hparams.kv_heads, hparams.head_dim)
        return cls.from_arguments(like, hparams, pool=pool, past=like.new_zeros(batch, dtype=torch.int32))

    @classmethod
    def from_arguments(cls, x, hparams, **arguments):
        return cls(*arguments["pool"].permute(2, 0, 3, 1, 4), arguments["past"], arguments["pool"])

    def arguments(self):
        return {"pool": self.pool, "past": self.past}


def test_a_new_cache_is_verified_and_timed_where_it_is_declared(monkeypatch, register, make_job, run_here):
    monkeypatch.setitem(kv_cache.CACHES, "interleaved", InterleavedCache)
    register(replace(eager.IMPL, name="new", caches=["interleaved"]))
    job = make_job("new", "eager", seq=3, timed=True, thorough=True)
    runs = run_here(replace(job, case=replace(job.case, context=20, cache="interleaved")))
    assert runs["new"].time, runs["new"].reason
    assert (runs["eager"].verdict, "no interleaved cache" in runs["eager"].reason) == ("unsupported", True)


def test_a_keyword_that_no_cache_has_is_an_error():
    with pytest.raises(TypeError, match="pool"):
        gpt2block.from_hf(new_hf_block(32, 2))(torch.zeros(1, 2, 32), pool=torch.zeros(1))


def test_a_new_card_is_built_for_once_its_architecture_is_listed(monkeypatch, capsys, tmp_path):
    from gpt2block.cli.main import main

    command = ["task=build", "gpu=rtx4090", "impl=eager", "layernorm=triton", "model=random", f"out={tmp_path}/a"]
    monkeypatch.delitem(arch.ARCHS, 89)
    assert main(command) == 2
    assert "sm_89 are not known" in capsys.readouterr().err
    monkeypatch.setitem(arch.ARCHS, 89, arch.Arch(sms=128, shared_kb=77))
    assert main(command) == 0
    assert "the card's 77 KB" in capsys.readouterr().out


def test_a_new_implementation_is_swapped_in_by_name(register):
    calls = []
    mlp = StageFunction(lambda *args: calls.append(args) or eager.mlp(*args), takes_matmul=False)
    register(replace(eager.IMPL, name="new", functions={"mlp": mlp}, fallback=eager.IMPL))
    block = gpt2block.from_hf(new_hf_block(32, 2), "new")
    block(torch.zeros(1, 2, 32))
    assert (block.stages, len(calls)) == ({**dict.fromkeys(STAGES, "eager"), "mlp": "new"}, 1)
