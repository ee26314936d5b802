"""Each script, on a seed that was not recorded, scores within its band of benchmark/results/bands.py."""

import numpy as np
import pytest
import scripts
from helpers import ROOT, Launcher, read_json

from benchmark.results import bands
from docs.drawing.score_tables import Results


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """The recorded runs know that module by its bare name."""
    monkeypatch.syspath_prepend(ROOT / "benchmark/speed")


def test_a_band_is_the_range_of_the_scores_with_a_margin():
    assert bands.limits(np.array([-200.0, -150, -100])) == (-300, 0)
    assert bands.limits(np.array([495.0, 500, 505])) == (395, 605)
    assert bands.limits(np.array([10.0])) == (6, 14)


def test_every_script_has_a_band_and_takes_its_flags():
    assert bands.BANDS.keys() == scripts.TINY.keys() == {path.stem for path in ROOT.glob("cleanrl/[!_]*.py")}
    for name, band in bands.BANDS.items():
        assert Launcher(scripts.load(name), band.flags).args(f"--env-id {band.env_id}").env_id == band.env_id


@pytest.mark.slow
@pytest.mark.parametrize("name", scripts.TINY)
def test_a_new_seed_scores_within_the_band(name, tmp_path):
    band = bands.BANDS[name]
    results = Results(ROOT / "benchmark/results")
    low, high = bands.limits(results.final(band.experiment, band.env_id, band.score))
    folder = Launcher(scripts.load(name), band.flags).train(tmp_path, f"--env-id {band.env_id} --seed 4")
    assert low <= read_json(folder / "result.json")[band.score] <= high
