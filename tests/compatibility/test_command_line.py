"""The release's keys, values and flags. test_results.py has those that its commands use, and their defaults."""

import json
import re
import shutil
from pathlib import Path

import pytest

from gpt2block.cli.main import main
from tests.compatibility.commands import ROOT, STAGES, files_in

KEYS = (
    "task profile gpu workload impl layernorm qkv attention proj mlp block params launch vs batch seq context causal "
    "dtype matmul model layer width heads seed timeout sanitize out runs stage lang solution arch seeds prompt tokens "
    "ladder hydra/launcher"
)
MAIN_IMPLS = ("hf", "eager", "libs", "compile", "triton", "cuda", "fused")
VARIANTS = ("cuda_mma", "cuda_fp32", "fused_triton")
CARDS = {"a100": 80, "h100": 90, "h200": 90, "b200": 100, "rtx3090": 86, "rtx4090": 89, "rtx5090": 120}
LADDERS = ("gemm_fp32", "gemm_16bit", "attention", "layernorm", "block")
HOPPER_GEMM = "block_m block_n teams multicast"
MMA_GEMM = "block_m block_n block_k stages warps_m warps_n"
FP32_GEMM = "block_m block_n block_k stages"
TRITON_GEMM = "block_m block_n block_k num_warps num_stages persistent tma"
TUNABLES = {  # in the order of STAGES
    "cuda": ("warps", HOPPER_GEMM, "cluster", f"{HOPPER_GEMM} split_k", f"{HOPPER_GEMM} split_k"),
    "cuda_mma": ("warps", MMA_GEMM, "block_m block_n warps", MMA_GEMM, MMA_GEMM),
    "cuda_fp32": ("warps", FP32_GEMM, "block_m block_n", FP32_GEMM, FP32_GEMM),
    "triton": ("block_m num_warps", TRITON_GEMM, "block_m block_n num_warps num_stages tma", TRITON_GEMM, TRITON_GEMM),
}


def words(text):
    return set(re.findall(r"[\w/]+", text))


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_the_help_names_every_released_key(flag, capsys):
    assert main([flag]) == 0
    assert words(KEYS) - words(capsys.readouterr().out) == set()


@pytest.mark.parametrize(
    ("arguments", "case"),
    [
        ("", [1, 1024, 768, "bfloat16", "bf16", True]),
        ("workload=prefill", [1, 1024, 768, "bfloat16", "bf16", True]),
        ("workload=batch", [8, 1024, 768, "bfloat16", "bf16", True]),
        ("workload=xl", [8, 1024, 1600, "bfloat16", "bf16", True]),
        ("workload=short", [1, 128, 768, "bfloat16", "bf16", True]),
        ("workload=decode", [1, 1, 768, "bfloat16", "bf16", True]),
        ("workload=leetgpu", [1, 1024, 768, "float32", "fp16", False]),
        ("workload=LeetGPU dtype=BF16", [1, 1024, 768, "bfloat16", "bf16", False]),
        ("batch=3 seq=7 width=128 causal=false workload=xl", [3, 7, 128, "bfloat16", "bf16", False]),
        ("dtype=fp32", [1, 1024, 768, "float32", "fp32", True]),
        ("dtype=float32 matmul=tf32", [1, 1024, 768, "float32", "tf32", True]),
        ("dtype=float matmul=half", [1, 1024, 768, "float32", "fp16", True]),
        ("dtype=torch.float16", [1, 1024, 768, "float16", "fp16", True]),
        ("dtype=fp32 dtype=bfloat16 +seq=9 ++batch=2", [2, 9, 768, "bfloat16", "bf16", True]),
        ("-m seq=range(8,25,8)", [1, 24, 768, "bfloat16", "bf16", True]),
        ("seq=8,16 --multirun", [1, 16, 768, "bfloat16", "bf16", True]),
    ],
)
def test_arguments_give_a_kernel_the_same_case(arguments, case):
    """A case is batch, seq, width, dtype, matmul and causal. Of a sweep, it is the last job's."""
    assert main(["task=build", "gpu=H100", "attention=kernels/observer.py", *arguments.split()]) == 0
    assert json.loads(Path("kernels/observed.json").read_text()) == case


@pytest.mark.parametrize("card", CARDS)
def test_a_card_keeps_its_architecture(card, capsys):
    assert main(["task=build", f"gpu={card}", "layernorm=starters/triton/layernorm.py"]) == 0
    assert f"sm_{CARDS[card]}" in capsys.readouterr().out


@pytest.mark.parametrize("impl", [*MAIN_IMPLS, *VARIANTS])
def test_impl_takes_every_released_name(impl):
    assert main(["task=build", "gpu=h100", f"impl={impl}", *(f"{stage}=eager" for stage in STAGES)]) == 0


def test_vs_takes_all_and_the_variants_and_out_has_a_default(run_py):
    """On a CPU, PyTorch has no tf32 and Triton no such head size, which keeps this quick."""
    case = "gpu=cpu width=192 heads=1 seq=1 context=2 matmul=tf32"
    run_py(f"task=verify impl=triton {case} vs=all,{','.join(VARIANTS)}", status=None)
    (file,) = Path("profiles/runs").glob("*/result.json")
    result = json.loads(file.read_text())
    assert {run["name"] for run in result["runs"]} >= {*MAIN_IMPLS, *VARIANTS}
    assert (result["case"]["context"], result["case"]["matmul"]) == (2, "tf32")


@pytest.mark.parametrize("impl", TUNABLES)
def test_a_kernel_still_offers_its_tunables(impl, capsys):
    """The refusal of an unknown one lists them, and compiles nothing."""
    dtype = "fp32" if impl == "cuda_fp32" else "bf16"
    for stage, tunables in zip(STAGES, TUNABLES[impl], strict=True):
        choice = ["impl=eager", f"{stage}={impl}", f"params.{stage}.unknown=1"]
        assert main(["task=build", "gpu=h100", f"dtype={dtype}", *choice]) == 2
        assert words(tunables) <= words(capsys.readouterr().err), stage


@pytest.mark.parametrize(
    "arguments",
    [
        "profile=nsys",
        "profile=ncu",
        "profile=tiles impl=fused launch=single",
        "task=verify sanitize=true",
        "task=judge solution=starters/torch/solution.py seeds=2 arch=sm_80",
        *(f"task=ladder ladder={ladder}" for ladder in LADDERS),
    ],
)
def test_what_needs_a_card_is_refused_for_that_and_not_as_unknown(arguments, capsys):
    model = [] if "task=judge" in arguments else ["model=random"]
    assert main(["gpu=cpu", *model, *arguments.split()]) == 2
    assert {"GPU", "CPU", "Hopper"} & words(capsys.readouterr().err)


@pytest.mark.parametrize("launcher", ["submitit_local", "submitit_slurm"])
def test_a_launcher_is_refused_outside_a_sweep_and_not_as_unknown(launcher, capsys):
    assert main([f"hydra/launcher={launcher}", "hydra.launcher.timeout_min=15", "gpu=cpu", "model=random"]) == 2
    assert re.search(r"\s-m\b", capsys.readouterr().err)


@pytest.mark.parametrize("stage", [*STAGES, "block", "solve"])
def test_new_writes_the_same_file_names_and_triton_by_default(stage):
    stem = "solution" if stage == "solve" else stage
    assert main(["task=new", f"stage={stage}"]) == 0
    assert "import triton" in Path(f"{stem}.py").read_text()
    for lang, suffix in {"triton": "py", "torch": "py", "cuda": "cu"}.items():
        assert main(["task=new", f"stage={stage}", f"lang={lang}", f"out=new/{lang}"]) == 0
        assert files_in(Path("new", lang)) == [f"{stem}.{suffix}"]


def test_new_copies_a_rung():
    assert main(["task=new", "stage=qkv", "qkv=ladder.registers"]) == 0
    assert 'extern "C" int qkv' in Path("qkv.cu").read_text()


def test_export_writes_both_entries():
    assert main(["task=export", "out=entries"]) == 0
    assert {"solution.cu", "solution.py"} <= set(files_in(Path("entries")))


def test_a_module_of_stage_functions_added_to_impls_is_an_implementation(tmp_path, run_py):
    tree = tmp_path / "tree"
    for folder in ("gpt2block", "impls", "configs"):
        shutil.copytree(ROOT / folder, tree / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "run.py", tree)
    (tree / "impls/mine.py").write_text("".join(Path(f"starters/torch/{stage}.py").read_text() for stage in STAGES))
    (tree / "configs/impl/mine.yaml").write_text("name: mine\nsummary: my own stages\n")

    run_py("task=verify gpu=cpu width=64 seq=5 impl=mine vs=[{impl:eager,mlp:mine}] out=run", root=tree)
    whole, swapped = json.loads(Path("run/result.json").read_text())["runs"]
    assert whole["stages"] == dict.fromkeys(STAGES, "mine")
    assert (swapped["verdict"], swapped["stages"]) == ("pass", dict.fromkeys(STAGES, "eager") | {"mlp": "mine"})
