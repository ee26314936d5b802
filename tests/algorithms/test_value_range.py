"""The distributional critics' atoms hold the task's values, whatever its rewards' size."""

import pytest
import torch
from helpers import scalars
from pytest import approx
from scripts import launcher, load

from cleanrl_utils.errors import UserError

# It pays 5 a step and never terminates, so every value is 5 / (1 - 0.9) = 50. No return of three steps exceeds 13.55.
SALARY = "--env-id quiz_envs:Salary-v0 --env-kwargs pay=5 --max-episode-steps 3 --gamma 0.9 --eval-episodes 0"
QUICK = {
    "fasttd3_continuous_action": "--num-steps 1 --tau 0.5 --critic-learning-rate 0.02 --critic-learning-rate-end 0.02",
    "flashsac_continuous_action": "--critic-target-update-tau 0.5 --learning-rate-peak 0.03 --learning-rate-end 0.03",
}
UNSCALED = {
    "fasttd3_continuous_action": ("--no-reward-normalization", "--v-max"),
    "flashsac_continuous_action": ("--no-normalize-reward", "--normalized-G-max"),
}


@pytest.mark.parametrize("name", QUICK)
def test_only_a_target_that_leads_beyond_an_end_counts_as_clipped(name):
    # With atoms to ±10, the margin is 0.1 at a discount of 0.9, and 1 after a termination.
    targets = torch.tensor([10.0, 10.05, 10.15, -10.15, 10.9, 11.1, 0, -10])
    discounts = torch.tensor([0.9, 0.9, 0.9, 0.9, 0, 0, 0.9, 0.9])
    assert load(name).clipped_share(targets, discounts, torch.linspace(-10, 10, 5)) == 3 / 8


@pytest.mark.parametrize("name", QUICK)
def test_unscaled_targets_that_pile_up_stop_the_run(name, tmp_path):
    flag, remedy = UNSCALED[name]
    with pytest.raises(UserError, match=f"pile up.*{remedy}"):
        launcher(name).train(tmp_path, f"{SALARY} {QUICK[name]} {flag} --total-timesteps 300")


@pytest.mark.parametrize("name", QUICK)
def test_scaled_targets_come_to_fit_though_values_exceed_every_return(name, tmp_path):
    folder = launcher(name).train(tmp_path, f"{SALARY} {QUICK[name]} --total-timesteps 600 --checkpoint-interval 0")
    shares = [share for _, share in scalars(folder, "clipped_share")]
    assert max(shares) > 0.9
    assert shares[-1] == 0


@pytest.mark.parametrize(
    ("name", "flags", "v_max", "scaled"),
    [
        ("fasttd3_playground", "--env-id WalkerRun", 10, True),
        ("fasttd3_playground", "--env-id PandaPickCube", 10, True),
        ("fasttd3_playground", "--env-id CheetahRun", 500, False),
        ("fasttd3_playground", "--env-id G1JoystickFlatTerrain", 10, False),
        ("fasttd3_playground", "--env-id WalkerRun --v-max 40", 40, False),
        ("fasttd3_continuous_action", "--env-id HalfCheetah-v4", 10, True),
        ("fasttd3_continuous_action", "--env-id HalfCheetah-v4 --v-max 2000", 2000, False),
        ("fasttd3_continuous_action", "--env-id HalfCheetah-v4 --v-max 20 --reward-normalization", 20, True),
        ("fasttd3_continuous_action", "--env-id h1hand-pole-v0", 250, False),
        ("fasttd3_continuous_action", "--env-id h1hand-pole-v0 --preset fast", 10, True),
        ("fasttd3_continuous_action", "--env-id Isaac-Velocity-Flat-G1-v0", 10, False),
        ("fasttd3_continuous_action", "--env-id Isaac-Cartpole-Direct-v0", 10, True),
    ],
)
def test_rewards_are_scaled_unless_the_task_or_the_user_has_a_range(name, flags, v_max, scaled):
    args = load(name).parse_args(flags.split())
    assert (args.v_max, args.reward_normalization) == (v_max, scaled)


def test_widening_shrinks_each_tasks_rewards_by_a_third():
    scaler = load("fasttd3_multitask").RewardScaler(tasks=2, support_limit=10)
    scaler.largest[0] = 40  # so the divisors are 4, and the deviation of 1
    scaler.widen()
    assert scaler(torch.tensor([6.0, 6.0]), torch.eye(2)).tolist() == approx([1, 4])
