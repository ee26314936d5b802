"""The peers' runs that the docs set beside ours. The peers come with `make .venv/.peers`."""

import pytest
from helpers import read_json, scalars

from benchmark.speed import peer_scores
from cleanrl_utils.errors import UserError

pytest.importorskip("sbx")
FLAGS = "--env-id Pendulum-v1 --total-timesteps 400 --learning-starts 390 --hidden-size 8 --eval-episodes 1"


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["sb3 td3", "sb3 sac", "sbx sac"])
def test_a_peer_leaves_a_run_folder_like_a_scripts(peer, tmp_path):
    folder = peer_scores.main([*peer.split(), *FLAGS.split(), f"--runs-dir={tmp_path}"])
    assert [step for step, _ in scalars(folder, "charts/episodic_return")] == [200, 400]
    assert read_json(folder / "config.json")["exp_name"] == peer.replace(" ", "_")
    assert -3300 < read_json(folder / "result.json")["eval_return"] < 0  # a step costs at most 16.3


def test_a_flag_that_a_peer_would_ignore_is_refused():
    with pytest.raises(UserError, match="a peer cannot follow --num-envs"):
        peer_scores.main(["sb3", "td3", "--num-envs", "2"])
