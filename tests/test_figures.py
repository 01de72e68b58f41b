"""The docs' figures are those of the results in `profiles/`, and their links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

from benchmarks import reference
from gpt2block.results.job import Device

ROOT = reference.ROOT
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)]+)\)")
REPOSITORY_PATH = re.compile(r"(?<![\w./-])(?:\.ci|benchmarks|configs|docs|gpt2block|impls|profiles|tests)/[\w./-]*")
PLACEHOLDER = re.compile(r"\b[A-Z]+\b(?!\.md)")  # as in impls/NAME.py
MADE_BY_A_RUN = "profiles/runs"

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


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert reference.SLOT.search(text)
    assert text == reference.refreshed(page), "run: make profiles ARGS=--figures"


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
