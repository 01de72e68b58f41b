import pytest

from tests.compatibility import commands


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    commands.furnish(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    commands.cache_gpt2(cache)
    return cache


@pytest.fixture
def run_py(hub_cache):
    """Runs the program in a process of its own, and checks its exit status unless that is None."""

    def run(arguments, status=0, root=commands.ROOT):
        done = commands.run_py(arguments, hub_cache, root)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    return run
