"""Here nsys and ncu are small programs that fail as the real ones do. The tests marked `gpu` run the real ones."""

import json

import pytest

from gpt2block.cli.main import main
from gpt2block.native import tools
from gpt2block.report import page
from gpt2block.results.job import Device
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Run
from gpt2block.results.stats import estimate
from gpt2block.tasks.common import jobs
from gpt2block.worker import devices

BUNDLED = "nsight-compute/{}/host/target-linux-x64/nsys"
LEAVE = (
    "stem = next((a for a in sys.argv if a.startswith('--output=')), '')[9:].replace('%%', '%')\n"
    "if sys.argv[1] == 'profile': pathlib.Path(stem + {!r}).touch()\n"
)
ORDER = ["layernorm", "qkv", "attention", "proj", "layernorm", "mlp"]


def order_of(kernels):
    stages = ["+".join(kernel["stages"]) for kernel in kernels]
    return [stage for stage, before in zip(stages, [None, *stages], strict=False) if stage != before]


def test_nsys_is_found_inside_the_newest_nsight_compute_unless_it_is_on_path(install_tool):
    with pytest.raises(tools.ToolError, match="profile=torch"):
        tools.find("nsys")
    _, newest = (install_tool(f"opt/{BUNDLED.format(version)}") for version in ("2024.1.0", "2025.3.1"))
    assert tools.find("nsys") == newest
    on_path = install_tool("bin/nsys")
    assert tools.find("nsys") == on_path


def test_an_export_that_hangs_is_stopped(install_tool):
    install_tool("bin/nsys", "time.sleep(600)")
    with pytest.raises(tools.ToolError, match="raise timeout="):
        tools.run("nsys", "export", limit=0.1)


@pytest.mark.parametrize(
    ("tool", "code", "advice", "kept"),
    [
        ("nsys", "print('[bold]oops', flush=True); os.kill(os.getpid(), 9)", "signal 9. Its last words:\n  [bold]", []),
        ("nsys", LEAVE.format(".qdstrm"), "libdw.so.1", ["timeline.qdstrm"]),
        ("nsys", LEAVE.format(".nsys-rep"), "could not export", ["timeline.nsys-rep"]),
        ("ncu", "print('==ERROR== ERR_NVGPUCTRPERM'); sys.exit(1)", "NVreg_RestrictProfilingToAdminUsers=0", []),
        ("ncu", "", "left no report", []),
    ],
)
def test_a_failed_profile_keeps_the_times(tool, code, advice, kept, install_tool, monkeypatch, tmp_path, capsys):
    def run_job(job):
        run = Run("fused", "pass", timing="graph", time=estimate([45.0] * 9))
        return Result.of(job, [run], Machine("H100", {}), seconds={})

    install_tool(f"bin/{tool}", code)
    monkeypatch.setattr(devices, "visible", lambda: [Device("NVIDIA H100", 90, 0, "GPU-0")])
    monkeypatch.setattr(devices, "LOCKS", tmp_path)
    monkeypatch.setattr(jobs, "run_job", run_job)
    monkeypatch.setattr(page, "write", lambda results, out: out / page.PAGE)
    out = tmp_path / "100%p"
    assert main(["model=random", "vs=none", f"profile={tool}", f"out={out}"]) == 2
    assert advice in capsys.readouterr().err
    assert sorted(file.name for file in out.iterdir()) == ["result.json", *kept]
    (run,) = json.loads((out / "result.json").read_text())["runs"]
    assert (run["median_us"], run["timeline"], run["counters"]) == (45, None, None)


def test_pytorchs_profiler_on_a_cpu(tmp_path, capsys):
    assert main(["gpu=cpu", "width=64", "seq=8", "vs=none", "profile=torch", f"out={tmp_path}"]) == 0
    seen = json.loads((tmp_path / "result.json").read_text())["runs"][0]["timeline"]
    assert (seen["source"], seen["mode"], seen["kernels"][0]["start_us"]) == ("torch", "cpu", 0)
    assert order_of(seen["kernels"]) == ORDER
    assert [kernel["name"] for kernel in seen["kernels"][-4:]] == ["addmm", "gelu", "addmm", "add"]
    assert "scaled_dot_product_attention" in capsys.readouterr().out
    assert str(tmp_path) not in (tmp_path / "trace.json").read_text()
    assert (tmp_path / "report.html").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("profiler", ["nsys", "ncu", "torch"])
def test_every_kernel_on_a_card_gets_its_stage(profiler, tmp_path):
    if profiler != "torch" and not any(tools.installed(profiler)):
        pytest.skip(f"needs {profiler}")
    assert main(["impl=eager", "model=random", "vs=none", f"profile={profiler}", f"out={tmp_path}"]) == 0
    (run,) = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert order_of(run["counters"] or run["timeline"]["kernels"]) == ORDER


@pytest.mark.hopper
def test_ncu_names_known_faults_and_gives_hf_and_compile_their_stages(tmp_path, capsys):
    if not any(tools.installed("ncu")):
        pytest.skip("needs ncu")
    rungs = "qkv=ladder.naive", "attention=ladder.online", "proj=ladder.wgmma", "mlp=ladder.wmma"
    assert main(["impl=eager", *rungs, "model=random", "vs=hf,compile", "profile=ncu", f"out={tmp_path}"]) == 0
    runs = json.loads((tmp_path / "result.json").read_text())["runs"]
    ours = {kernel["name"]: kernel for kernel in runs[0]["counters"]}
    causes = [ours[name]["cause"] for name in ("naive_gemm", "online_attention", "wgmma_gemm", "wmma_gemm")]
    assert causes == ["uncoalesced", "no_tensor_cores", "few_ctas", "bank_conflicts"]
    naive = ours["naive_gemm"]
    assert naive["lines"][0]["samples_pct"] > 10
    assert naive["l2_bytes"] > naive["dram_bytes"] > 1e6
    theirs = {run["name"]: order_of(run["counters"]) for run in runs[1:]}
    assert theirs["hf"] == ORDER
    assert theirs["compile"] == ["layernorm", "qkv", "attention", "proj", "proj+layernorm", "mlp"]
    assert "qkv: the largest differences first" in capsys.readouterr().out
