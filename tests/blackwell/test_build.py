"""What `cuda` and `fused` choose and compile for Blackwell. `test_cards.py` judges their machine code."""

import re
import zipfile
from dataclasses import replace

import pytest
import torch

from benchmarks import figures
from benchmarks.blackwell import estimate, first_run
from benchmarks.blackwell.estimate import Kind, choose
from gpt2block.cli import arguments, compose, schema
from gpt2block.core import registry
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STAGES
from gpt2block.core.planner import assign
from gpt2block.impls import cuda
from gpt2block.impls._first_contact import Outcome, probe
from gpt2block.native import nvcc, sass
from gpt2block.results.job import Device
from gpt2block.worker import devices
from tests.tasks.build_task.specs import gpt2

B200, B300 = 100, 103


def ran_by(name, arch=B200, **changes):
    owners = assign(dict.fromkeys(STAGES, registry.load(name)), replace(gpt2(arch), **changes))
    return {stage: impl.name for stage, impl in owners.items() if impl.name != name}


@pytest.mark.parametrize("arch", [B200, B300])
def test_what_the_kernels_do_not_cover_goes_to_a_backend(arch):
    assert ran_by("cuda", arch) == ran_by("fused", arch) == {}
    assert ran_by("cuda", arch, head_dim=128) == ran_by("fused", arch, head_dim=128) == {"attention": "cuda_mma"}
    assert ran_by("cuda", arch, inner=1000) == {"mlp": "cuda_mma"}
    assert set(ran_by("fused", arch, inner=1000).values()) == {"fused_triton"}


@pytest.mark.parametrize(
    ("name", "params", "backends"),
    [
        ("cuda", {"qkv": {"block_m": 256, "block_n": 96}, "mlp": {"split_k": 2}}, {}),
        ("cuda", {"qkv": {"block_k": 32}, "attention": {"warps": 8}}, {"qkv": "cuda_mma", "attention": "cuda_mma"}),
        ("cuda", {"proj": {"block_m": 64}}, {"proj": "cuda_mma"}),
        ("fused", {"qkv": {"block_n": 256}}, {}),
        ("fused", {"mlp": {"block_n": 128, "num_warps": 8}}, {"mlp": "fused_triton"}),
        ("fused", {"layernorm": {"num_warps": 2}}, {"layernorm": "fused_triton"}),
    ],
)
def test_a_tunable_that_only_a_backend_has_selects_it(name, params, backends):
    assert ran_by(name, params=params) == backends


def test_the_megakernels_are_refused():
    with pytest.raises(Unsupported, match=r"written for Hopper, and this is sm_100\. Use launch=chain"):
        ran_by("fused", launch="single")


@pytest.mark.slow
def test_a_b300_gets_tcgen05_too_in_fp16_and_with_tunables():
    spec = replace(gpt2(B300, "fp16"), params={"proj": {"block_m": 256, "block_n": 160}})
    units = [unit for stage in ("attention", "proj") for unit in cuda.ON_BLACKWELL.cuda_units(stage, spec)]
    kernels = [kernel for compiled in nvcc.compile_all(units) for kernel in sass.cuda_kernels(compiled)]
    assert [kernel.name for kernel in kernels if kernel.spilled] == []
    assert sorted(kernel.name for kernel in kernels if kernel.instruction == "tcgen05") == [
        "attention<Attention<AllKeys>>",
        "attention<Attention<BoundedKeys>>",
        "proj<Gemm<GemmTile<160,2,1,false>,Residual>>",
    ]


@pytest.mark.slow
def test_first_contact_reaches_every_tile():
    reached = set()
    for trial in (trial for trial in probe.TRIALS if trial.seq > 32):  # fewer rows are the skinny GEMM's
        rows, width = trial.batch * trial.seq, trial.width
        sizes = [(width, 3 * width, Kind.PLAIN), (width, 3 * width, Kind.NEEDS_MOMENTS), (width, 4 * width, Kind.PLAIN)]
        for inputs, outputs, kind in (
            *sizes,
            (width, width, Kind.ADDS_RESIDUAL),
            (4 * width, width, Kind.ADDS_RESIDUAL),
        ):
            reached.add((choose(rows, inputs, outputs, kind).name, kind == Kind.ADDS_RESIDUAL))
    tiles = (re.search(r"(GemmTile<.*?>),(Residual)?", kernel) for kernel in estimate.machine_code())
    assert reached == {(found[1], bool(found[2])) for found in tiles if found}


@pytest.mark.slow
def test_the_stored_estimate_is_that_of_these_kernels():
    """Another nvcc moves it a little."""
    stored = figures.rows_of(figures.ESTIMATE)
    for workload, shape in estimate.WORKLOADS.items():
        rows = [
            (row["kernel"], row["tile"], float(row["estimated_us"])) for row in stored if row["workload"] == workload
        ]
        assert rows == [(kernel, tile, pytest.approx(us, rel=0.1)) for kernel, tile, us in estimate.kernels(*shape)]


@pytest.mark.parametrize("passed", [True, False])
def test_every_run_of_the_owners_command_is_a_valid_job(passed, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "visible", lambda: [Device("NVIDIA B200", B200, 0, "GPU-0")])
    runs = [words[1:] for words in first_run.steps(passed, tmp_path).values() if words[0] == "run.py"]
    points = [point for words in runs for point in compose.points(arguments.parse(words))]
    for point in points:
        schema.check(point.config)
    impls = {variant.impl for point in points for variant in point.task.prepare(point.config).variants}
    assert impls == {"libs", "cuda_mma", "fused_triton", *(("cuda", "fused") if passed else ())}


def test_the_owners_command_keeps_what_it_found(monkeypatch, tmp_path, capsys):
    outcomes = {"bf16": Outcome(None), "fp16": Outcome("cuda on 1 × 128 × 64 hung")}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda card: "NVIDIA B200")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: (10, 0))
    monkeypatch.setattr(first_run, "first_contact", lambda arch, card: outcomes)
    monkeypatch.setattr(first_run, "steps", lambda passed, _: {"short": ["-c", f"print({passed}); exit(2)"]})
    monkeypatch.setattr("sys.argv", ["first_run", str(tmp_path / "my b200.zip")])
    assert first_run.main() == 1
    archive = zipfile.ZipFile(tmp_path / "my b200.zip")
    found = [
        "first contact in bf16: passed",
        "first contact in fp16: cuda on 1 × 128 × 64 hung",
        "short: exit status 2",
    ]
    assert archive.read("summary.txt").decode().splitlines()[1:] == found == capsys.readouterr().out.splitlines()[1:4]
    assert archive.read("short.txt") == b"False\n"


def test_the_owners_command_refuses_another_card(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["first_run"])
    with pytest.raises(SystemExit, match="2"):
        first_run.main()
    assert "needs a B200 or a B300, and there is no GPU" in capsys.readouterr().err
