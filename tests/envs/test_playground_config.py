"""--env-kwargs on Playground."""

import pytest
from copies import PLAYGROUND
from scripts import TINY, launcher, load

from cleanrl_utils import playground
from cleanrl_utils.envs import playground_task
from cleanrl_utils.errors import UserError

GO1 = "Go1JoystickFlatTerrain"


def task(name, changes):
    playground.jax_device(None)
    config = playground_task.default_config(name, "jax")
    playground_task.override(config, changes)
    return playground_task.Task(name, config)


@pytest.mark.parametrize("name", [*PLAYGROUND, "ppo_locomotion"])
def test_every_script_passes_its_overrides_on(name):
    args = launcher(name).args(f"--env-id {GO1} --env-kwargs reward_config.scales.pose=2 command_config.a=[1,0,0]")
    config = load(name).make_env(args, True).config
    assert (config.reward_config.scales.pose, config.command_config.a) == (2, [1, 0, 0])
    assert playground_task.default_config(GO1, "jax").reward_config.scales.pose == 0.5


def test_an_override_outranks_a_scripts_own_change():
    flags = "--env-id G1JoystickFlatTerrain --use-tuned-reward --env-kwargs reward_config.scales.pose=-7"
    env = load("fasttd3_playground").make_env(launcher("fasttd3_playground").args(flags), True)
    assert env.config.reward_config.scales.pose == -7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pose": 1}, r"has no pose\. Its keys are .*Kp.*reward_config\.scales\.pose"),
        ({"reward_config": 1}, "has no reward_config"),
        ({"impl": "warp"}, "has no impl"),
        ({"Kp": "soft"}, "needs a finite number"),
        ({"Kp": float("nan")}, "needs a finite number"),
        ({"episode_length": 2.5}, "needs a whole number"),
        ({"pert_config.enable": 2}, "needs True or False"),
        ({"command_config.a": [1, 2]}, "needs a list of that length"),
        ({"sim_dt": 0}, "must be above 0"),
    ],
)
def test_a_bad_override_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        task(GO1, changes)


@pytest.mark.parametrize("name", [name for name in TINY if "playground" in name or "locomotion" in name])
def test_evaluation_keeps_the_stock_reward_and_takes_the_other_changes(name):
    script = load(name)
    args = script.parse_args(["--env-id", GO1, "--env-kwargs", "reward_config.scales.pose=9", "Kp=20"])
    training, evaluation = (script.make_env(args, x).env.config for x in (True, False))
    assert (training.reward_config.scales.pose, training.Kp) == (9, 20)
    assert (evaluation.reward_config.scales.pose, evaluation.Kp) == (0.5, 20)
