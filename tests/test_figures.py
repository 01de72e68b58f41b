"""The figures in the docs are those of the results in `profiles/`."""

import pytest

from benchmarks import reference
from gpt2block.job import Card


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
    monkeypatch.setattr(reference.cards, "visible", lambda: [Card(name, 90, 0, "")])
    assert reference.card_folder().name == folder
