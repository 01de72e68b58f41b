import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test starts with nothing built."""
    monkeypatch.setenv("GPT2BLOCK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
