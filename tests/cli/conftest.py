import pytest

from gpt2block.cli import arguments, compose, schema
from gpt2block.results.job import Device
from gpt2block.worker import devices
from tests.whole_models import small_random  # noqa: F401


@pytest.fixture
def install_cards(monkeypatch):
    """Takes (name, arch) pairs, and makes those the machine's cards."""

    def install(*found):
        installed = [Device(name, arch, ordinal, f"GPU-{ordinal}") for ordinal, (name, arch) in enumerate(found)]
        monkeypatch.setattr(devices, "visible", lambda: installed)

    return install


@pytest.fixture
def prepared():
    """What each job of a command would run, with random weights."""

    def prepare(command):
        points = compose.points(arguments.parse(["model=random", *command.split()]))
        for point in points:
            schema.check(point.config)
        return [point.task.prepare(point.config) for point in points]

    return prepare
