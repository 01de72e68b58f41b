import pytest

from gpt2block import cards
from gpt2block.job import Card


@pytest.fixture
def install_cards(monkeypatch):
    """Takes (name, arch) pairs, and makes those the machine's cards."""

    def install(*found):
        installed = [Card(name, arch, ordinal, f"GPU-{ordinal}") for ordinal, (name, arch) in enumerate(found)]
        monkeypatch.setattr(cards, "visible", lambda: installed)

    return install
