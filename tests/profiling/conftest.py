import sys

import pytest

from gpt2block.native import tools


@pytest.fixture
def install_tool(tmp_path, monkeypatch):
    """Hides the machine's profilers. Takes a path under `tmp_path` and Python code, and makes that a program."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(tools, "NSIGHT_ROOTS", (tmp_path / "opt",))

    def install(place, code=""):
        program = tmp_path / place
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!{sys.executable}\nimport os, pathlib, sys, time\n{code}\n")
        program.chmod(0o755)
        return program

    return install
