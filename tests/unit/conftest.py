import pytest


@pytest.fixture(autouse=True)
def no_programs(monkeypatch):
    """These tests must give the same result whether or not llama-server is installed."""
    monkeypatch.setenv("PATH", "")
