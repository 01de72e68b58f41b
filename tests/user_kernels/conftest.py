import pytest

from gpt2block import catalog
from gpt2block.job import Contender

PREAMBLE = "import torch\nimport torch.nn.functional as F\nfrom gpt2block.impls import eager\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def enter(tmp_path):
    """Writes a file, and gives the contender that has it as a stage or as its `block`."""

    def write(key, text, name="mine.py", impl="eager", preamble=PREAMBLE, **params):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(preamble * name.endswith(".py") + text)
        file, params = catalog.kernel(key, name), {key: params} if params else {}
        if key == "block":
            return Contender(name, file, params=params)
        return Contender(name, impl, {key: file}, params=params)

    return write


@pytest.fixture
def verdict_on(enter, make_job, run_here):
    """The run of one file."""

    def run(key, text, name="mine.py", **case):
        return run_here(make_job(enter(key, text, name), **case))[name]

    return run
