import pytest


@pytest.fixture
def quick_reports(quick_reports, monkeypatch):
    """A run also gathers no data for the plots. The shared `finished` run of test_cli.py does."""
    monkeypatch.setattr("prunekit.cli.measuring._inspect_dense", lambda job: {})
