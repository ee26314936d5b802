from pathlib import Path

import pytest


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Where rlops looks by default, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return Path("runs")


@pytest.fixture
def undrawn(monkeypatch):
    """Figures are saved as empty files. Rendering them is most of what rlops costs."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)
