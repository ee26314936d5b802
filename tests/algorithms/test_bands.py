"""Each script, on a seed that was not recorded, scores within its band of benchmark/bands.py."""

import importlib

import numpy as np
import pytest
import scripts
from helpers import ROOT, Launcher, read_json


@pytest.fixture
def bands(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    return importlib.import_module("bands")


def test_a_band_is_the_range_of_the_scores_with_a_margin(bands):
    assert bands.limits(np.array([-200.0, -150, -100])) == (-300, 0)
    assert bands.limits(np.array([495.0, 500, 505])) == (395, 605)
    assert bands.limits(np.array([10.0])) == (6, 14)


def test_every_script_has_a_band_and_takes_its_flags(bands):
    assert bands.BANDS.keys() == scripts.TINY.keys() == {path.stem for path in ROOT.glob("cleanrl/[!_]*.py")}
    for name, band in bands.BANDS.items():
        assert Launcher(scripts.load(name), band.flags).args(f"--env-id {band.env_id}").env_id == band.env_id


@pytest.mark.slow
@pytest.mark.parametrize("name", scripts.TINY)
def test_a_new_seed_scores_within_the_band(bands, name, tmp_path):
    band = bands.BANDS[name]
    results = importlib.import_module("drawing.score_tables").Results(ROOT / "benchmark/results")
    low, high = bands.limits(results.final(band.experiment, band.env_id, band.score))
    folder = Launcher(scripts.load(name), band.flags).train(tmp_path, f"--env-id {band.env_id} --seed 4")
    assert low <= read_json(folder / "result.json")[band.score] <= high
