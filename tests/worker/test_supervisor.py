import os
from pathlib import Path

import pytest

import gpt2block
from gpt2block.worker.benchmark import run_job


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Makes implementations that a worker can import, each with a `qkv` that starts with the given line."""
    root = Path(gpt2block.__file__).parent.parent
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(root), os.environ.get("PYTHONPATH", "")]))
    (tmp_path / "planted").mkdir()
    (tmp_path / "sitecustomize.py").write_text(
        f"import gpt2block.impls\ngpt2block.impls.__path__.append({str(tmp_path / 'planted')!r})\n"
    )

    def write(**lines):
        for name, line in lines.items():
            (tmp_path / "planted" / f"{name}.py").write_text(
                "import os, sys, time, torch\nfrom gpt2block.impls import eager as FALLBACK\n"
                f"def qkv(x, weight, bias):\n    {line}\n    return torch.addmm(bias, x, weight)\n"
            )

    return write


def test_the_others_finish_without_those_that_kill_or_hang_the_worker(plant, make_job, tmp_path, capfd):
    pid_file = tmp_path / "pid"
    plant(
        chatty="print('hello from a kernel')",
        killed="os.kill(os.getpid(), 11)",
        exits="sys.exit(0)",
        hangs=f"print(os.getpid(), file=open({str(pid_file)!r}, 'w'), flush=True); time.sleep(600)",
    )
    result = run_job(make_job("killed", "chatty", "exits", "hangs", timed=True, timeout=10))
    killed, chatty, exits, hangs = result.runs
    assert [run.verdict for run in result.runs] == ["error", "pass", "error", "error"]
    assert "signal 11" in killed.reason
    assert "exit status 0" in exits.reason
    assert "timeout=" in hangs.reason
    assert chatty.time is not None
    assert result.exit_status == 2
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)
    printed = capfd.readouterr()
    assert ("hello from a kernel" in printed.out, "hello from a kernel" in printed.err) == (False, True)


@pytest.mark.gpu
def test_a_broken_context_and_a_failed_capture_cost_only_a_restart(plant, make_job):
    plant(illegal="x[torch.full((1,), 10**6, device=x.device)]", synchronises="x.sum().item()")
    illegal, synchronises, eager = run_job(make_job("illegal", "synchronises", "eager", gpu=True, timed=True)).runs
    assert illegal.verdict == "error"
    assert (synchronises.timing, eager.timing) == ("stream", "graph")
