"""The docs' figures are those of the results in `profiles/`, and their links and paths lead somewhere."""

import json
import re
import shutil
from pathlib import Path

import pytest

from benchmarks import figures, reference, runs
from gpt2block.results.job import Device

ROOT = runs.ROOT
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)]+)\)")
REPOSITORY_PATH = re.compile(r"(?<![\w./-])(?:\.ci|benchmarks|configs|docs|gpt2block|impls|profiles|tests)/[\w./-]*")
PLACEHOLDER = re.compile(r"\b[A-Z]+\b(?!\.md)")  # as in impls/NAME.py
MADE_BY_A_RUN = "profiles/runs"
RELEASED = ROOT / "tests/compatibility/format_1/results"
SOURCES = {".py", ".cu", ".cuh", ".h"}
COMMENT = re.compile(r'(?://|#) .*|"""[\s\S]*?"""')
# Settings and limits come in ms, s, % and rates, so those count only after a word that reports a measurement.
FIGURE = re.compile(
    r"""\d[\d,.]*\ ?(?:µs|microseconds|tokens/s)
    | \b(?:reaches|achieves|gets|at)\ \d[\d,.]*\ (?:TFLOP|[GT]B)/s
    | \d[\d.]*×(?!\d)
    | \d[\d.]*(?:%|\ times)\ (?:faster|slower|as\ fast)
    | \b(?:takes|took|costs|saves)\ (?:about\ )?\d[\d.]*\ (?:ms|s|seconds|minutes)\b
    | \bpass\ +[\d.]+/\d+\ +[\d.,]+""",
    re.VERBOSE,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_relative_links_and_their_anchors_resolve(page):
    assert [link for link in RELATIVE_LINK.findall(prose(page)) if not resolves(link, page)] == []


@each_page
def test_repository_paths_in_backticks_exist(page):
    paths = [path for code in re.findall(r"`([^`]+)`", prose(page)) for path in REPOSITORY_PATH.findall(code)]
    literal = [path for path in paths if not PLACEHOLDER.search(path) and not path.startswith(MADE_BY_A_RUN)]
    assert [path for path in literal if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert figures.SLOT.search(text)
    assert text == figures.refreshed(page), "run: make profiles ARGS=--figures"


@pytest.mark.parametrize(
    "text",
    [
        "14.0 µs",
        "5,306 tokens/s",
        "is 3.9× ahead",
        "2 times faster",
        "takes 19 s",
        "at 2 TB/s",
        "fused   pass   3.49/20   43.6",
    ],
)
def test_a_typed_figure_is_recognised(text):
    assert FIGURE.search(text)


@each_page
def test_no_figure_is_typed_into_a_page(page):
    text = page.read_text(encoding="utf-8")
    typed = figures.SLOT.sub("", text) if page in figures.PAGES else text
    assert FIGURE.findall(typed) == [], "store a run with make profiles, and link to its table"


def test_no_figure_is_typed_into_a_comment():
    files = [file for name in ("gpt2block", "impls", "benchmarks") for file in (ROOT / name).rglob("*")]
    texts = {file: file.read_text(encoding="utf-8") for file in files if file.suffix in SOURCES}
    assert [(file, c) for file, text in texts.items() for c in COMMENT.findall(text) if FIGURE.search(c)] == []


def test_every_stored_file_comes_from_a_listed_run():
    card = runs.PROFILES / "h100"
    stored = {file.relative_to(card) for file in card.rglob("*") if file.is_file()}
    assert stored <= {Path(name, kept) for name in runs.RUNS for kept in runs.KEPT}


def test_hf_and_compile_are_among_the_figures():
    shown = figures.details(runs.PROFILES / "h100")
    assert re.search(r"\| `hf` \| \d", shown) and re.search(r"\| `compile` \| \d", shown)


def test_each_kind_of_result_gets_its_table(tmp_path):
    for name, released in {"decode": "h100_decode", "judge_triton": "judge"}.items():
        shutil.copytree(RELEASED / released, tmp_path / name)
    printed = {
        "paged": 'case,contender,us,share\n"2 on 2, 1 × 8",cuda,5,0.1\n"4 on 2, 1 × 8, FP8",cuda,6,0.2\n',
        "int4": "inputs,outputs,rows,contender,us\n64,64,1,cuda,1.5\n64,128,16,cuda,2.5\n",
        "waits": 'what,time,unit\n"This, cold",2.5,s\n',
        "operators": "operator,size,contender,us,share\nrope,1 × 1,native,7,0.1\n"
        "rope,1 × 2,native,9,0.25\nrope,1 × 2,cuda,3,0.75\n",
        "operators_smollm2": "forward,us\nNative,1234.4\n",
        "masked": "call,us,unmasked_us,ratio\nPadded,2200.04,2000,1.10\nCached,20,,\n",
        "generate_calls": "call,contender,tokens_per_s\nA,patched,2000.2\nB,patched,9\nA,stock,100\nB,stock,3\n",
    }
    for name, text in printed.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / runs.PRINTED).write_text(text, encoding="utf-8")
    shown = figures.details(tmp_path)

    fused, libs = json.loads((tmp_path / "decode/result.json").read_text())["runs"]
    assert f"| 1 × 1 × 768, behind 1023 | {fused['median_us']:.1f} | {libs['median_us']:.1f} |" in shown
    entry = json.loads((tmp_path / "judge_triton/result.json").read_text())["runs"][0]
    assert f"| {entry['median_us']:.1f} | {max(case['share'] for case in entry['cases']):.3f}, in " in shown
    assert "|---|\n| 1 × 8, FP8 | 6.0 (20%) |" in shown and "|---|\n| 16 | 2.5 |" in shown
    assert "| This, cold | 2.5 s |" in shown
    assert "| Padded | 2,200.0 | 2,000.0 | 1.10× |\n| Cached | 20.0 |  |  |" in shown
    assert "| Patched | Stock |\n|---|---|---|\n| A | 2,000 | 100 |\n| B | 9 | 3 |" in shown
    assert "|---|\n| `rope`, 1 × 2 | 9.0 (25%) | 3.0 (75%) |" in shown and "| Native | 1,234 |" in shown
    assert f"[operators](../profiles/{tmp_path.name}/operators)" in shown and "kernels alone" not in shown


def test_the_readme_says_how_to_measure_generation_while_no_result_is_stored(tmp_path):
    assert "make profiles ARGS=generate_calls" in figures.generate_calls(tmp_path)


def test_what_a_script_prints_is_stored_unless_it_fails(tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text("import sys; print(sys.argv[1]); sys.exit(sys.argv[1] == 'broken')")
    for printed, succeeds in (("whole", True), ("broken", False)):
        monkeypatch.setitem(runs.RUNS, "waits", f"{script} {printed}")
        assert reference.measure("waits", tmp_path / "card") == succeeds
        assert (tmp_path / "card/waits" / runs.PRINTED).read_text() == "whole\n"


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA RTX A6000", "rtxa6000"),
        ("NVIDIA B200", "b200"),
    ],
)
def test_each_card_has_its_own_folder(name, folder, monkeypatch):
    monkeypatch.setattr(reference.devices, "visible", lambda: [Device(name, 90, 0, "")])
    assert reference.card_folder().name == folder
