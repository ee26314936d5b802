"""--env-kwargs on Playground, and what EnvPool's ports make of a config."""

import numpy as np
import pytest
from copies import PLAYGROUND
from scripts import TINY, launcher, load

from cleanrl_utils import playground
from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs.envpool import pools, ports
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError
from cleanrl_utils.flags import Settings

GO1 = "Go1JoystickFlatTerrain"
WALKERS = [GO1, "Go1JoystickRoughTerrain", "SpotFlatTerrainJoystick", "BerkeleyHumanoidJoystickFlatTerrain"]
OTHERS = ["ApolloJoystickFlatTerrain", "BarkourJoystick", "BerkeleyHumanoidJoystickRoughTerrain", "Op3Joystick"]
OTHERS += ["Go1Getup", "Go1Handstand", "Go1Footstand", "H1InplaceGaitTracking", "H1JoystickGaitTracking", "SpotGetup"]
OTHERS += ["SpotJoystickGaitTracking", *(f"{x}Joystick{y}Terrain" for x in ("G1", "T1") for y in ("Flat", "Rough"))]


def task(name, changes):
    playground.jax_device(None)
    config = playground_task.default_config(name, "jax")
    playground_task.override(config, changes)
    return playground_task.Task(name, config)


def played(name, steps=20, **options):
    pool = pools.make(f"playground/{name}", [0, 1], **options)
    pool.reset()
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, 2, *pool.action_space.shape))
    outcomes = [pool.step(x) for x in actions]
    terms = [x for *_, info in outcomes for key, x in info.items() if key.startswith("reward_")]
    return np.concatenate([ports._observation(x[0]) for x in outcomes] + terms, axis=None)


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


def test_a_weight_reaches_envpools_reward():
    def first_terms(changes):
        envs = ports.PortBridge(task(GO1, changes), Settings(), 2, (1,), Restarts())
        envs.reset(seed=0)
        rewards = envs.step(np.zeros((2, 12)))[1]
        return rewards, envs.reward_terms(["pose"])[:, 0].numpy()

    (stock, pose), (changed, tripled) = first_terms({}), first_terms({"reward_config.scales.pose": 1.5})
    np.testing.assert_allclose(tripled, 3 * pose, rtol=1e-6)
    np.testing.assert_allclose(changed - stock, 0.02 * 2 * pose, rtol=1e-4)


def test_what_a_port_has_no_option_for_is_named():
    changes = {"pert_config.enable": True, "Kp": 30, "command_config.b": [1, 0, 0.5]}
    options, refused = ports.options_for(task(GO1, changes))
    assert options == {"kp": 30, "command_b0": 1, "command_b1": 0, "command_b2": 0.5}
    assert refused == ["pert_config.enable"]


@pytest.mark.slow
def test_each_option_that_go1s_port_is_given_has_an_effect():
    config = playground_task.flattened(task(GO1, {}).config.to_dict())
    stock = played(GO1, 150)
    unmoved = set()
    for key, value in config.items():
        if np.asarray(value).dtype.kind == "f":
            options, _ = ports.options_for(task(GO1, {key: (np.array(value) / 2).tolist()}))
            if options and np.array_equal(played(GO1, 150, **options), stock):
                unmoved.add(key)
    waiting = {"reward_config.scales.stand_still", "command_config.b"}  # for a new command
    assert unmoved <= waiting | {"reward_config.scales.dof_pos_limits"}  # no joint comes near its limit


@pytest.mark.parametrize("name", [*WALKERS, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)])
def test_a_robot_without_its_looks_has_the_same_physics(name):
    whole = played(name, base_path=pools.options_of(f"playground/{name}")["base_path"])
    np.testing.assert_array_equal(played(name), whole)


@pytest.mark.parametrize("name", [name for name in TINY if "playground" in name or "locomotion" in name])
def test_evaluation_keeps_the_stock_reward_and_takes_the_other_changes(name):
    script = load(name)
    args = script.parse_args(["--env-id", GO1, "--env-kwargs", "reward_config.scales.pose=9", "Kp=20"])
    training, evaluation = (script.make_env(args, x).env.config for x in (True, False))
    assert (training.reward_config.scales.pose, training.Kp) == (9, 20)
    assert (evaluation.reward_config.scales.pose, evaluation.Kp) == (0.5, 20)
