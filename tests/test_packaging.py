import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_an_installed_copy_is_whole_and_runs_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("gpt2block", "impls", "configs"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", f"--target={site}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "gpt2block"}
    expected = files_under(source / "gpt2block")
    expected |= {folder / file for folder in map(Path, ("impls", "configs")) for file in files_under(source / folder)}
    assert files_under(site / "gpt2block") == expected

    shutil.rmtree(source)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    command = [site / "bin/gpt2block", "gpu=cpu", "width=64", "seq=4", "task=verify"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert len(list(tmp_path.glob("profiles/runs/*/result.json"))) == 1
