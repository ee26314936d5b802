from pathlib import Path

import pytest


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Where rlops looks by default, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return Path("runs")
