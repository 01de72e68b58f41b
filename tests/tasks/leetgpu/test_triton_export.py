import ast
import runpy
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpt2block.tasks.leetgpu import bundle_python
from tests.tasks.leetgpu.samples import BIASES, FOUR


def test_it_passes_in_the_interpreter_on_both_sides_of_the_exact_path(exported, judge_here):
    run = judge_here(exported[1], [FOUR, replace(BIASES, tokens=33)])
    exact, rounded = (margin.share for margin in run.cases)
    assert exact < 0.01 < rounded < 0.85


def test_it_imports_only_torch_triton_and_the_standard_library(exported):
    nodes = list(ast.walk(ast.parse(exported[1].read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"torch", "triton"}


@pytest.mark.parametrize("tokens", [1, 1024])
def test_it_uses_torch_only_to_allocate_and_view(exported, tokens):
    operators = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), keywords=None):
            operators.add(operator)
            return operator(*args, **keywords or {})

    solve = runpy.run_path(str(exported[1]))["solve"]
    solve.__globals__["launch"] = lambda *args, **keywords: None
    arguments = torch.empty(tokens, 768), torch.empty(tokens, 768), torch.empty(7_087_872), tokens
    with Record():
        solve(*arguments)
    assert {str(operator) for operator in operators if not operator.is_view} == {"aten.new_empty.default"}


@pytest.fixture
def bundled(tmp_path, monkeypatch):
    """Bundles `main.run` out of a package with the given modules."""

    def bundle(**modules):
        monkeypatch.setattr(bundle_python, "ROOT", root := tmp_path / "package")
        root.mkdir()
        for name, text in {"__init__": "", "stand_ins": "", **modules}.items():
            (root / f"{name}.py").write_text(text, encoding="utf-8")
        return bundle_python.bundle("package.main", "run", "package.stand_ins")

    return bundle


def test_the_bundler_follows_names_and_takes_nothing_else(bundled):
    text = bundled(
        main="from package.a import K, f\nfrom package.b import g as g\n"
        "def run(unused=0):\n return len('é'), f(K), g(), unused",
        a="import math\nimport os\n# kept\nJ, K = 1, 9\n"
        "def f(v):\n return [math.sqrt(v) + J for _ in 'x']\nunused = os",
        b="def g():\n return h()\ndef h():\n raise SystemExit",
        stand_ins="def h():\n return 'stand-in'",
    )
    exec(text, scope := {})
    assert scope["run"]() == (1, [4], "stand-in", 0)
    assert "# kept" in text and "import os" not in text


def test_the_bundler_refuses_two_things_of_one_name(bundled):
    with pytest.raises(ValueError, match="both called K"):
        bundled(main="from package.a import f\nK = 1\ndef run():\n return f() + K", a="K = 2\ndef f():\n return K")


@pytest.mark.parametrize("line", ["from package import a", "from package.a import f as a"])
def test_the_bundler_refuses_what_is_not_imported_by_its_name(bundled, line):
    with pytest.raises(ValueError, match="Import it by name"):
        bundled(main=f"{line}\ndef run():\n return a", a="def f():\n return 1")
