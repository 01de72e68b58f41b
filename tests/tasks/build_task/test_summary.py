import pytest
from rich.console import Console

from gpt2block.native.sass import CompiledKernel
from gpt2block.tasks.build import BuildReport, KernelRow, render
from tests.tasks.build_task.specs import gpt2


@pytest.mark.parametrize(("dynamic", "ending"), [(0, "memory."), (None, "memory, without what + ? adds at launch.")])
def test_the_summary_counts_only_the_shared_memory_that_it_knows(dynamic, ending, capsys):
    kernel = CompiledKernel("gemm", "gemm", 96, 1024, dynamic, 0, "FFMA")
    report = BuildReport(gpt2(90), rows=(KernelRow("mine.cu", ("qkv",), kernel),), not_covered={}, listings={})
    Console(width=200).print(*render(report))
    assert capsys.readouterr().out.rstrip().endswith(ending)
