"""task=judge and task=export as they are typed, on a CPU."""

from pathlib import Path

import pytest

from gpt2block.cli.main import main
from gpt2block.core.errors import UsageError
from gpt2block.report.load import load
from gpt2block.results.job import Device
from gpt2block.tasks.leetgpu import challenge
from gpt2block.tasks.leetgpu.challenge import target_of
from gpt2block.tasks.leetgpu.judge import names_of
from tests.tasks.leetgpu.samples import FOUR, REUSED, RIGHT, SHORT_TIMED, judged, torch_entry, warnings_of


@pytest.fixture(autouse=True)
def short_cases(monkeypatch):
    for name, short in {"CASES": (FOUR,), "EXTRAS": (REUSED,), "TIMED": SHORT_TIMED}.items():
        monkeypatch.setattr(challenge, name, short)


def test_a_crash_or_a_hang_counts_against_its_case_and_the_rest_still_runs(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # so the second worker need not compile PyTorch again
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    body = f"print('chatter', flush=True)\nif seq_len == 3: __import__('os')._exit(7)\n{RIGHT}"
    candidate, other = torch_entry(tmp_path, body), torch_entry(tmp_path, "__import__('time').sleep(99)", "slow.py")
    status, (ours, theirs) = judged(candidate, tmp_path / "out", "gpu=cpu", f"vs={other},none", "timeout=3")

    assert (status, ours["verdict"], ours["median_us"]) == (0, "pass", None)
    assert warnings_of(ours) == {REUSED.name: "It ended the process with exit status 7."}
    assert theirs["verdict"] == "error" and "no answer in 3 s" in theirs["reason"]
    shown = capfd.readouterr()
    assert f"entry.py: warning. {REUSED.name}" in shown.out
    assert "chatter" in shown.err and "chatter" not in shown.out


@pytest.mark.parametrize(("body", "status", "verdict"), [(RIGHT, 0, "pass"), ("output.copy_(x)", 1, "fail")])
def test_the_candidate_decides_the_status_and_the_report_reads_the_result(tmp_path, capsys, body, status, verdict):
    candidate = torch_entry(tmp_path, body, "[bold] café.py")
    assert judged(candidate, tmp_path / "out", "gpu=cpu")[0] == status
    found = [(run.name, run.verdict, bool(run.time)) for run in load([tmp_path / "out"])[0].runs]
    assert found == [(candidate.name, verdict, status == 0), ("plain PyTorch", "pass", True)]
    assert str(tmp_path) not in (tmp_path / "out/result.json").read_text()
    shown = capsys.readouterr().out
    assert candidate.name in shown and ("speed-up" in shown) == (status == 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("task=judge", "needs solution=FILE"),
        ("task=judge solution=gone.py", "cannot be read"),
        ("task=judge solution=broken.py", "not valid Python"),
        ("task=judge solution=solution.cu", "needs an NVIDIA GPU"),
        ("task=judge solution=entry.py vs=libs", "vs=libs is not an entry"),
        ("task=judge solution=entry.py seeds=0", "seeds=0 is out of range. Give a whole number from 1"),
        ("task=judge solution=entry.py seq=64", "no use for seq=64"),
        ("task=export attention=triton params.qkv.block_n=64", "no use for attention=triton, params.qkv.block_n=64"),
        ("task=export out=.", "solution.cu is not an earlier export"),
        ("task=export out=entry.py", "cannot be written"),
    ],
)
def test_bad_input_says_what_to_type(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, text in {"entry.py": "", "broken.py": "def solve(", "solution.cu": "// mine"}.items():
        Path(name).write_text(text)
    assert main([*arguments.split(), "gpu=cpu"]) == 2
    assert message in capsys.readouterr().err
    assert Path("solution.cu").read_text() == "// mine" and not list(tmp_path.rglob("result.json*"))


def test_a_file_without_solve_is_told_the_signature(tmp_path):
    (file := tmp_path / "empty.py").write_bytes(b"\xef\xbb\xbfimport torch\r\n")
    status, (run,) = judged(file, tmp_path / "out", "gpu=cpu", "vs=none")
    assert (status, run["verdict"]) == (2, "error") and "solve(x, output, weights, seq_len)" in run["reason"]


def test_export_writes_both_files_and_renews_them(tmp_path):
    for _ in range(2):
        assert main(["task=export", "impl=fused", f"out={tmp_path}/new"]) == 0
    assert {file.name for file in (tmp_path / "new").iterdir()} == {"solution.cu", "solution.py"}


def test_arch_is_the_cards_own_unless_it_is_given():
    h100 = Device("H100", 90, 0, "GPU-0")
    assert [target_of(arch, h100) for arch in (None, "90", "SM_80", "sm_90a")] == ["sm_90a", "sm_90", "sm_80", "sm_90a"]
    for arch in ("hopper", "sm_100a"):
        with pytest.raises(UsageError, match="arch=sm_90a"):
            target_of(arch, h100)


def test_entries_get_unique_names():
    files = [Path(name) for name in ("old/s.cu", "new/s.cu", "new/s.cu", "new/t.py")]
    assert names_of(files) == ["old/s.cu", "new/s.cu", "new/s.cu #2", "t.py"]
