"""Each script, on a seed that was not recorded, scores within its band of benchmark/results/bands.py."""

import numpy as np
import pytest
import scripts
from helpers import ROOT, Launcher

from benchmark.results import bands
from cleanrl_utils.rlops import local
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


@pytest.fixture(scope="module")
def recorded():
    results = Results(ROOT / "benchmark/results")
    return lambda band: np.array([bands.score(run, band) for run in results.runs(band.experiment, band.env_id)])


@pytest.mark.parametrize("name", [name for name, band in bands.BANDS.items() if band.early_steps])
def test_slower_learning_falls_below_the_band(name, recorded):
    band = bands.BANDS[name]
    slowing = 4 if name in ("ppo_playground", "sac_playground") else 2  # these two's seeds differ widely
    low, _ = bands.limits(recorded(band))
    assert np.median(recorded(band._replace(early_steps=band.early_steps // slowing))) < low


@pytest.mark.slow
@pytest.mark.parametrize("name", scripts.TINY)
def test_a_new_seed_scores_within_the_band(name, recorded, tmp_path):
    band = bands.BANDS[name]
    low, high = bands.limits(recorded(band))
    folder = Launcher(scripts.load(name), band.flags).train(tmp_path, f"--env-id {band.env_id} --seed 4")
    (run,) = local.find_runs([folder], [])
    assert low <= bands.score(run, band) <= high
