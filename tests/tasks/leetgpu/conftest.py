import pytest

from gpt2block.job import Architecture, Case, Contender, Job, Model
from gpt2block.leetgpu import entries, export
from gpt2block.leetgpu.hearing import Hearing
from tests.leetgpu.samples import SHORT_TIMED, hear_here


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """solution.cu and solution.py."""
    return export.write(tmp_path_factory.mktemp("export"))


@pytest.fixture
def judge_here():
    """Gives the run of one Python entry on the CPU."""

    def judge(file, trials, seeds=1):
        entry = entries.enter(file.name, file, entries.language_of("solution", file), None)
        case, model = Case(1, SHORT_TIMED.tokens, False, "fp32", "fp32"), Model("random", Architecture())
        job = Job((Contender(entry.name, entry.language),), case, model, None, None, True, 0, 60)
        return hear_here(Hearing(job, (entry,), tuple(trials), SHORT_TIMED, seeds)).runs[0]

    return judge
