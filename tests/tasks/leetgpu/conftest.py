import pytest

from gpt2block.results.job import Variant
from gpt2block.tasks.leetgpu import challenge, export
from gpt2block.tasks.leetgpu.request import JudgeRequest
from tests.tasks.leetgpu.samples import SHORT_TIMED


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """solution.cu and solution.py."""
    return export.write(tmp_path_factory.mktemp("export"))


@pytest.fixture
def judge_here(make_job, serve_here):
    """Gives the run of one Python entry on the CPU."""

    def judge(file, cases, seeds=1):
        entry = challenge.enter(file.name, file, challenge.language_of("solution", file, None), None)
        variant = Variant(entry.name, entry.language)
        job = make_job(variant, seq=SHORT_TIMED.tokens, causal=False, model=challenge.MODEL, timed=True)
        request = JudgeRequest(job, entries=(entry,), cases=tuple(cases), timed=SHORT_TIMED, seeds=seeds)
        return serve_here(request).run_of(entry)

    return judge
