import pytest

from swapper.engines.llama.flags import Flags


@pytest.fixture(autouse=True)
def no_programs(monkeypatch):
    """These tests must give the same result whether or not llama-server is installed."""
    monkeypatch.setenv("PATH", "")
    Flags._of.cache_clear()  # it remembers the environment
    yield
    Flags._of.cache_clear()
