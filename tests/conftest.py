import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def quick_reports(monkeypatch):
    """A run of the command line draws no figures and times its models briefly, which saves it most of its time."""
    monkeypatch.setattr("prunekit.reporting.page._figures", lambda *_: ())
    monkeypatch.setattr("prunekit.cli.measuring.TIMING_SECONDS", 0)
