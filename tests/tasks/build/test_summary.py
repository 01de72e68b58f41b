import pytest
from rich.console import Console

from gpt2block.build.render import show
from gpt2block.build.report import Kernel, Report, Row
from gpt2block.contract import Spec

SPEC = Spec(768, 12, 3072, 1e-5, 0.125, True, "bf16", "bf16", 90)


@pytest.mark.parametrize(("dynamic", "ending"), [(0, "memory."), (None, "memory, without what + ? adds at launch.")])
def test_the_summary_vouches_only_for_shared_memory_that_it_knows(dynamic, ending, capsys):
    kernel = Kernel("gemm", "gemm", 96, 1024, dynamic, 0, "FFMA")
    show(Report(SPEC, (Row("mine.cu", ("qkv",), kernel),), ()), Console(width=200))
    assert capsys.readouterr().out.rstrip().endswith(ending)
