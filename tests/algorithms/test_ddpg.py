"""DDPG in torch and in JAX: its maths, its experience, and whole runs."""

import json
from contextlib import nullcontext

import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    Launcher,
    Recorder,
    evaluate,
    only_run,
    python,
    read_json,
    resume,
    same_weights,
    scalars,
    weights,
    without_replay,
)

from cleanrl import ddpg_continuous_action as ddpg
from cleanrl import ddpg_jax
from cleanrl_utils import compiling, storage
from cleanrl_utils.errors import UserError

TINY = (
    "--env-id toy_envs:Target-v0 --no-cuda --hidden-size 8 --batch-size 4 --learning-starts 12 --total-timesteps 48 "
    "--eval-episodes 2"
)
TAGS = ("charts/episodic_return", "losses/qf1_loss", "losses/actor_loss", "eval/episodic_return")


@pytest.fixture(params=[ddpg, ddpg_jax], ids=["torch", "jax"])
def script(request):
    return request.param


def tiny(script):
    return Launcher(script, f"{TINY} {'--no-compile' if script is ddpg else ''}")  # JAX is quicker compiled, even here


def collected(script, flags, steps, act=None):
    args, rng = tiny(script).args(flags), np.random.default_rng(0)
    envs = script.gym_vector.training_envs(script.make_env, args)
    envs.log, (obs, _) = Recorder(envs), envs.reset(seed=1)
    low, high = script.finite_bounds(envs.single_action_space, 1)
    replay = script.ReplayBuffer(obs.shape[1], len(low), args)
    for _ in range(steps):
        obs = script.step_envs(envs, obs, script.explore(obs, act, low, high, rng, args), replay, envs.log)
    return envs, replay


def updates(folder):
    """How many steps the critic and the actor have taken."""
    saved = weights(folder)
    return tuple(int(saved.get(f"{x}_adam.steps", saved.get(f"{x}_adam.0.count"))) for x in ("critic", "actor"))


def as_flax(module):
    layers = enumerate(module.network[::2])
    arrays = {f"Dense_{i}": {"kernel": x.weight.T, "bias": x.bias} for i, x in layers}
    return {"params": jax.tree.map(lambda x: jax.numpy.array(x.detach().numpy()), arrays)}


class Twins:
    """A torch agent and a JAX agent for the Counter envs, which start from the same weights."""

    def __init__(self, flags, compiled=None):
        self.args = tiny(ddpg).args(flags)
        bounds = np.array([-1, 0.1]), np.array([0.3, 50])
        self.agent, self.state = ddpg.Agent(2, *bounds, self.args), ddpg_jax.initial_state(2, *bounds, self.args)
        self.bounds = ddpg_jax.bounds_between(*bounds)
        flags = tiny(ddpg_jax).args(f"{flags} --compile {compiled is ddpg_jax}")
        self.jax_steps = ddpg_jax.jax_setup.compiled(ddpg_jax.gradient_steps, flags)
        self.copy_weights()

    def copy_weights(self):
        names = ("actor", "critic", "target_actor", "target_critic")
        self.state = self.state._replace(**{name: as_flax(getattr(self.agent, name)) for name in names})

    def update(self, batches):
        """Each one's (critic loss, mean value, actor loss)."""
        in_torch = ddpg.gradient_steps(self.agent, jax.tree.map(torch.from_numpy, batches), self.args)
        self.state, in_jax = self.jax_steps(self.state, batches, self.bounds)
        return [[float(metrics[tag]) for tag in in_torch] for metrics in (in_torch, in_jax)]


def test_the_defaults_are_the_published_ones(script):
    published = {"env_id": "Hopper-v4", "total_timesteps": 10**6, "buffer_size": 10**6, "gamma": 0.99, "tau": 0.005}
    published |= {"batch_size": 256, "policy_frequency": 2, "learning_rate": 3e-4, "learning_starts": 25_000}
    published |= {"exploration_noise": 0.1, "hidden_size": 256, "num_envs": 1, "num_updates": 1, "seed": 1}
    assert published.items() <= vars(script.parse_args([])).items()


def test_an_update_worked_out_by_hand():
    """Q(s, a) = the second action + 1, and the actor is at the centre of its bounds, 25.05, far outside [-1, 1]."""
    twins = Twins("--gamma 0.5 --tau 0.25 --learning-rate 0.001 --no-rescale-actions")
    with torch.no_grad():
        for name, parameter in twins.agent.named_parameters():
            parameter.zero_()
            if "critic.network" in name and "weight" in name:
                parameter[0, -1 if ".0." in name else 0] = 1
            elif name.endswith("critic.network.4.bias"):
                parameter.fill_(1)
    twins.copy_weights()
    batch = {"obs": [[0, 0], [0, 0]], "actions": [[0, 2], [0, 4]], "rewards": [1, 2], "terminated": [0, 1]}
    batches = {name: np.array([x], np.float32) for name, x in (batch | {"next_obs": batch["obs"]}).items()}
    # The targets are 1 + 26.05 / 2 and 2, and the values 3 and 5. Adam's first step moves each weight by its rate,
    # here upwards, so the actor then meets Q = (((25.05 x 1.001 + 0.001) x 1.001 + 0.001) x 1.001 + 1.001.
    expected = [(11.025**2 + 3**2) / 2, 4, -(((25.05 * 1.001 + 0.001) * 1.001 + 0.001) * 1.001 + 1.001)]
    assert twins.update(batches) == [pytest.approx(expected, rel=1e-6)] * 2
    copy = jax.tree.map(np.asarray, twins.state)
    for target_actor, target_critic in (
        (as_flax(twins.agent.target_actor), as_flax(twins.agent.target_critic)),
        (copy.target_actor, copy.target_critic),
    ):
        assert target_actor["params"]["Dense_2"]["bias"].tolist() == pytest.approx([0, 0.00025], rel=1e-4)
        assert target_critic["params"]["Dense_2"]["bias"].tolist() == pytest.approx([1.00025], abs=1e-6)


@pytest.mark.parametrize("script", [pytest.param(ddpg, marks=pytest.mark.slow), ddpg_jax], ids=["torch", "jax"])
def test_the_two_scripts_agree_over_twenty_updates(script):
    """Each compiled, against the other run eagerly."""
    twins = Twins("--rescale-actions --hidden-size 32 --learning-rate 1e-3 --tau 0.1", compiled=script)
    _, replay = collected(ddpg, "--env-id toy_envs:CounterEnds-v0", 40)
    before, rng = as_flax(twins.agent.actor), np.random.default_rng(0)
    with compiling.switched_on() if script is ddpg else nullcontext():
        for _ in range(10):
            np.testing.assert_allclose(*twins.update(replay.sample(rng, 2, 16)), rtol=1e-4)
    for name in ("actor", "critic", "target_actor", "target_critic"):
        ours, theirs = as_flax(getattr(twins.agent, name)), getattr(twins.state, name)
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-6), ours, theirs)
    assert abs(before["params"]["Dense_1"]["kernel"] - twins.state.actor["params"]["Dense_1"]["kernel"]).max() > 5e-3


@pytest.mark.parametrize(
    ("task", "next_obs", "terminated"),
    [
        ("Counter", [[1, 1], [1, 2], [1, 3], [2, 1]], [0, 0, 0, 0]),
        ("CounterEnds", [[1, 1], [1, 2], [2, 1], [2, 2]], [0, 1, 0, 1]),
        ("CounterBoth", [[1, 1], [1, 2], [1, 3], [2, 1]], [0, 0, 1, 0]),
        ("CounterNaN", [[1, 1], [1, 2], [1, 2], [2, 1]], [0, 0, 0, 0]),
    ],
)
def test_rows_hold_the_true_last_observation_and_never_join_episodes(script, task, next_obs, terminated):
    envs, replay = collected(script, f"--env-id toy_envs:{task}-v0", 4)
    rows = {name: column[:4] for name, column in replay.columns.items()}
    assert (rows["next_obs"].tolist(), rows["terminated"].tolist()) == (next_obs, terminated)
    assert (rows["obs"][:, 0] == rows["next_obs"][:, 0]).all() and np.isfinite(rows["rewards"]).all()
    assert envs.log.nonfinite == (task == "CounterNaN")


def test_envpool_stores_no_reset_step(script):
    flags = "--env-id dm_control/walker-run-v0 --num-envs 2 --max-episode-steps 3"
    envs, replay = collected(script, flags, 7)
    obs, next_obs = (replay.columns[name][:14].reshape(7, 2, -1) for name in ("obs", "next_obs"))
    assert envs.metadata["setup"]["backend"] == "envpool" and (obs[1:] == next_obs[:-1]).all((1, 2)).tolist() == [
        1,
        1,
        0,
        1,
        1,
        0,
    ]
    assert envs.log.finished[2][1] == pytest.approx(replay.columns["rewards"][6:12:2].sum())


def test_the_ring_keeps_the_newest_rows_and_samples_only_those(script):
    for steps, kept in ((2, {1, 2}), (8, {6, 7, 8})):
        _, replay = collected(script, "--env-id toy_envs:Endless-v0 --num-envs 3 --buffer-size 11", steps)
        batch = replay.sample(np.random.default_rng(0), 2, 100)
        assert set(batch["rewards"].flat) == kept and (batch["obs"][..., 1] + 1 == batch["rewards"]).all()


def test_noise_scales_with_each_range_and_differs_between_envs(script):
    """The env itself refuses an action outside [-1, 0.3] x [0.1, 50]."""
    flags = "--env-id toy_envs:Counter-v0 --num-envs 2 --total-timesteps 2000"
    actions = collected(script, flags, 1000, lambda obs: np.array([-0.35, 25.05]))[1].columns["actions"]
    assert actions.std(0) == pytest.approx([0.065, 2.495], rel=0.05)
    assert abs(np.corrcoef(actions[::2, 0], actions[1::2, 0])[0, 1]) < 0.1
    for act in (None, lambda obs: np.zeros(2)):
        actions = collected(script, f"{flags} --exploration-noise 5", 1000, act)[1].columns["actions"]
        assert [*actions.min(0), *actions.max(0)] == pytest.approx([-1, 0.1, 0.3, 50], abs=0.1)


def test_a_missing_bound_is_placed_by_unbounded_scale(script):
    space = gym.spaces.Box(np.array([-np.inf, 1, -1e10, -2]), np.array([np.inf, np.inf, 5, 7]), dtype=float)
    assert np.array(script.finite_bounds(space, 3)).tolist() == [[-3, 1, -1, -2], [3, 7, 5, 7]]


@pytest.mark.parametrize(("envs", "steps", "iterations"), [(1, 100, 44), (3, 96, 14), (7, 98, 6)])
def test_the_budget_counts_transitions(script, tmp_path, envs, steps, iterations):
    flags = f"--num-envs {envs} --total-timesteps 101 --num-updates 3 --eval-interval 50 --max-episode-steps 2"
    folder = tiny(script).train(tmp_path, flags)
    assert read_json(folder / "result.json")["steps"] == steps and updates(folder) == (6 * iterations, 3 * iterations)
    assert len(scalars(folder, "charts/episodic_return")) == steps // 2
    assert [step for step, _ in scalars(folder, "eval/episodic_return")] == [{1: 50, 3: 54, 7: 56}[envs], steps]


@pytest.mark.parametrize("task", [pytest.param("dm_control/lqr-lqr_2_1-v0", marks=pytest.mark.slow), "Hopper-v5"])
def test_resuming_is_exact_and_evaluation_changes_nothing(script, tmp_path, task):
    flags = f"--env-id {task} --env-backend gymnasium --num-envs 3 --max-episode-steps 7 --total-timesteps 90"
    flags += " --buffer-size 21"
    cut, whole = resume(script, tiny(script).stopped(tmp_path / "cut", flags, 5)), tiny(script).train(tmp_path, flags)
    assert same_weights(cut, whole) and [scalars(cut, tag) for tag in TAGS] == [scalars(whole, tag) for tag in TAGS]
    assert same_weights(whole, tiny(script).train(tmp_path, f"{flags} --eval-interval 6"))
    assert not same_weights(whole, tiny(script).train(tmp_path, f"{flags} --seed 2"))


def test_a_buffer_that_was_not_saved_is_refilled(script, tmp_path, capsys):
    with without_replay():
        folder = tiny(script).stopped(tmp_path, iteration=9)
    resume(script, folder)
    assert "refilling it with 18 uncounted steps" in capsys.readouterr().out
    assert storage.load_tree(folder / "checkpoint.npz")["state"]["replay"]["written"] == 48
    assert updates(folder) == (36, 18) and read_json(folder / "result.json")["steps"] == 48


def test_divergence_stops_the_run_and_keeps_the_checkpoint(script, tmp_path):
    with pytest.raises(UserError, match="no longer finite"):
        tiny(script).train(tmp_path, "--learning-rate 1e30 --checkpoint-interval 2")
    assert all(np.isfinite(x).all() for x in weights(only_run(tmp_path)).values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--buffer-size 1e13 --total-timesteps 1e13", "GB.*lower --buffer-size"),
        ("--buffer-size 2 --num-envs 3", "--buffer-size must be at least"),
        ("--total-timesteps 1", "--total-timesteps must be at least"),
        ("--tau 2", "--tau"),
        ("--exploration-noise nan", "--exploration-noise"),
        ("--env-id CartPole-v1", "Discrete.*Box"),
    ],
)
def test_bad_input_names_the_flag_and_leaves_no_folder(script, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        tiny(script).train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


def test_it_learns_and_a_new_process_plays_the_same_without_the_other_framework(script, tmp_path):
    flags = "--env-id toy_envs:Aim-v0 --num-envs 2 --total-timesteps 1600 --hidden-size 32 --batch-size 64 --gamma 0"
    folder = tiny(script).train(tmp_path, f"{flags} --learning-starts 600 --learning-rate 3e-3 --exploration-noise 0.3")
    score = read_json(folder / "result.json")["eval_return"]
    done = python("-X", "importtime", script.__file__, "--evaluate", folder)
    assert json.loads(done.stdout.splitlines()[-1])["eval_return"] == score > -1.5
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"torch", "jax"} == {"torch" if script is ddpg else "jax"}


def test_onnx_gives_the_actors_actions(tmp_path):
    folder = tiny(ddpg).train(tmp_path, "--env-id toy_envs:Counter-v0")
    evaluate(ddpg, folder, "--export-onnx")
    obs = np.random.default_rng(0).normal(0, 9, (50, 2)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(folder / "policy.onnx").run(["action"], {"observation": obs})
    actor = ddpg.load_policy(str(folder), ddpg.parse_args(["--evaluate", str(folder)]))
    np.testing.assert_allclose(actions, actor.act(obs), atol=1e-4)


@pytest.mark.slow
def test_video(script, tmp_path):
    done = python(
        script.__file__, *tiny(script).argv(tmp_path, "--env-id Hopper-v5 --capture-video --max-episode-steps 5")
    )
    assert done.returncode == 0 and (only_run(tmp_path) / "videos/step-48.mp4").stat().st_size > 1000


def test_without_flax_the_script_gives_the_install_command():
    hide = "import runpy, sys; sys.modules['flax'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    done = python("-c", hide, ddpg_jax.__file__)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "pip install '.[jax]'" in done.stderr


@pytest.mark.slow
def test_it_solves_pendulum(script, tmp_path):
    flags = "--env-id Pendulum-v1 --total-timesteps 20000 --learning-starts 2000 --eval-episodes 50 --runs-dir"
    folder = script.train(script.parse_args([*flags.split(), str(tmp_path)]))
    assert read_json(folder / "result.json")["eval_return"] > -200
