import pytest

from gpt2block.core import registry
from gpt2block.core.impl import Impl
from gpt2block.impls import eager


@pytest.fixture
def own_impl(own_kernels, monkeypatch):
    """Registers an `Impl` with these fields as `own`, with `eager` for what it leaves out."""

    def register(**fields):
        own_kernels()
        monkeypatch.setitem(registry.IMPLS, "own", registry.Registration("a test's kernels"))
        registry.module_of("own").IMPL = Impl(name="own", fallback=eager.IMPL, **fields)

    return register
