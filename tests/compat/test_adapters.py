"""Programs written against release cd6cf31, which drive a script's parts by hand, still get `train`'s own weights."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from helpers import evaluate, read_json, train, weights
from scripts import launcher, load, quick_for

from cleanrl_utils import jax_setup, run_folder

CPU = torch.device("cpu")
FASTTD3 = ("fasttd3_continuous_action", "fasttd3_multitask", "fasttd3_playground")


def set_up(name, tmp_path, flags=""):
    """The script, its flags, and the folder of a run with them."""
    flags = f"--eval-episodes 2 {flags}"
    args = launcher(name).args(f"{flags} --runs-dir {tmp_path}")
    return load(name), args, launcher(name).train(tmp_path, flags)


def assert_same(state, folder):
    saved = weights(folder)
    assert state.keys() == saved.keys()
    for name, array in saved.items():
        np.testing.assert_allclose(state[name], array, rtol=1e-5, atol=1e-7, err_msg=name)


def score(folder):
    return pytest.approx(read_json(folder / "result.json")["eval_return"], rel=1e-5)


@pytest.mark.parametrize("flags", ["", "--num-envs 2 --stagger"], ids=["gymnasium", "envpool"])
@pytest.mark.parametrize("name", ["ppo_continuous_action", "rpo_continuous_action"])
def test_ppo(name, flags, tmp_path):
    script, args, folder = set_up(name, tmp_path, flags)
    script.prepare(args)
    torch.manual_seed(args.seed)
    (envs := script.Envs(args, training=True)).start()
    agent, policy = script.Agent(envs.obs_size, 1, args), script.Policy(envs.obs_size, envs.space, args)
    optimiser = script.Adam(list(agent.parameters()))
    scaler = {"returns": np.zeros(args.num_envs), "moments": (0.0, 1.0, 1e-4)}
    policy.actor.load_state_dict(agent.actor.state_dict())
    while envs.steps < 96:
        optimiser.lr.fill_(args.learning_rate * (1 - envs.steps / 96))
        rollout = script.collect(envs, policy, agent.log_std.detach().exp(), args.num_steps)
        rollout["rewards"] = script.scale_rewards(rollout["rewards"], rollout["ended"], scaler, args.gamma)
        batch = script.make_batch(agent, rollout, args)
        metrics = script.update(agent, optimiser, batch, script.minibatch_step, args)
        policy.actor.load_state_dict(agent.actor.state_dict())
    assert_same(torch.nn.ModuleDict({"agent": agent, "policy": policy, "optimiser": optimiser}).state_dict(), folder)
    assert np.mean(script.play(policy, args, [])) == score(folder) and len(metrics) == len(script.METRICS) + 1
    assert script.Envs(args, training=True).restore(envs.state_dict()) == (not flags)

    loss, values = script.ppo_loss(agent, batch, args)
    before = agent.log_std.clone()
    optimiser.step(list(agent.parameters()), torch.autograd.grad(loss, list(agent.parameters())), 0.5)
    assert values.shape == (6,) and agent.log_std != before


def test_a_program_can_put_its_own_make_env_in_place(tmp_path, monkeypatch):
    script, stock = load("rpo_continuous_action"), load("rpo_continuous_action").make_env

    def make_env(env_id, render_mode=None):
        return script.gym.wrappers.ClipAction(stock(env_id, render_mode))

    monkeypatch.setattr(script, "make_env", make_env)
    folder = train(script, tmp_path, "--env-id Pendulum-v1")
    assert read_json(folder / "config.json")["time_limit"] == 200
    assert evaluate(script, folder)["eval_return"] == score(folder)


def test_make_env_without_flags_has_no_time_limit():
    env = load("rpo_continuous_action").make_env("Pendulum-v1")
    env.reset()
    assert not any(env.step(np.zeros(1))[3] for _ in range(201))


@pytest.mark.parametrize("name", ["ddpg_continuous_action", "ddpg_jax"])
def test_ddpg(name, tmp_path):
    script, args, folder = set_up(name, tmp_path)
    script.prepare(args)
    envs, rng = script.Envs(args, training=True), np.random.default_rng(args.seed)
    replay, learner = script.Replay(envs, args), script.Learner(envs, args)
    envs.reset(envs.ids)
    while envs.steps < 96:
        learning = envs.steps >= args.learning_starts
        for _ in range(2):
            script.collect(envs, replay, learner.act if learning else None, rng, args)
        if learning:
            assert learner.update(replay.sample(rng, 2, args.batch_size)).shape == (len(script.METRICS),)
    assert_same(learner.state_dict(), folder)
    learner.restore(weights(folder))
    assert np.mean(script.play(learner.act, args, [])) == score(folder) and learner.is_finite()
    (other := script.Replay(envs, args)).restore(replay.state_dict())
    assert np.array_equal(other.columns["obs"], replay.columns["obs"])


def test_both_forms_of_minimise():
    """Adam's first step is as long as the learning rate."""
    network = torch.nn.Linear(1, 1, bias=False)
    start, parameters = network.weight.item(), list(network.parameters())
    load("ddpg_continuous_action").Adam(network).minimise(network.weight.sum(), network, learning_rate=0.5)
    (adam := load("sac_playground").Adam(parameters, 0.25)).minimise(network.weight.sum(), parameters, 0.01)
    assert network.weight.item() == pytest.approx(start - 0.75, abs=1e-5)
    assert adam.first[0].item() == pytest.approx(0.1 * 0.01)


@pytest.mark.parametrize("name", quick_for(*FASTTD3[:2], among=FASTTD3))
def test_fasttd3(name, tmp_path):
    script, args, folder = set_up(name, tmp_path, "--num-eval-envs 4 --eval-episodes 4")
    learner = script.Learner(args, script.prepare(args))
    learner.envs.start()
    with run_folder.open_run(args, script.ALGORITHM, script.__file__, 12 * args.num_envs) as run:
        script.learn(learner, script.Envs(args, CPU, training=False), run, args)
    assert_same(weights(run.folder), folder)
    assert score(run.folder).expected == score(folder)
    again = script.Learner(args, CPU)
    with run_folder.restoring(run.folder, "checkpoint") as saved:
        again.restore(saved)
    script.warm_start(again.agent, str(folder), args)
    assert again.iteration == 12 and again.iterate()["rewards"].shape == (args.num_envs,)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("ppo_playground", ""), ("ppo_playground", "--recipe slm_lab"), ("sac_playground", "")],
)
def test_playground_in_torch(name, flags, tmp_path):
    script, args, folder = set_up(name, tmp_path, f"{flags} --eval-episodes 4")
    learner = script.Learner(args, script.prepare(args))
    learner.envs.start()
    while learner.steps < 96:
        learner.iterate(*[learner.steps / 96] * (name == "ppo_playground"))
    assert_same(learner.agent.state_dict(), folder)
    played = script.play(learner.agent.policy, script.Envs(args, CPU, training=False), args)
    assert played[0].mean().item() == score(folder) and np.isfinite(list(learner.read_metrics().values())).all()


@pytest.mark.slow
def test_playground_in_jax(tmp_path):
    script, args, folder = set_up("ppo_playground_jax", tmp_path, "--eval-episodes 4")
    devices = script.prepare(args)
    sim = script.Simulator(args, args.num_envs, training=True)
    state, counters = script.starting_state(sim, 1, args)
    with run_folder.open_runs([args], script.ALGORITHM, script.__file__, 96) as (run,):
        step = script.replicated(partial(script.iterate, sim=sim, args=args), 1, devices, args)
        script.learn(step, state, [(run, args, counters)], 96, args)
    assert_same(weights(run.folder), folder)
    assert score(run.folder).expected == score(folder)


def test_atari(tmp_path):
    script, args, folder = set_up("ppo_atari_envpool_xla_jax", tmp_path, "--total-timesteps 16")
    script.prepare(args)
    rng, network = np.random.default_rng(args.seed), script.Network(4)
    agent = jax.jit(partial(script.initial_agent, network=network, args=args))(script.draw_key(rng))
    games, pool_step = script.start_games(pool := script.make_pool(args, 2, 1, 0))
    gather = script.compiled(partial(script.collect, pool_step=pool_step, network=network, args=args), args)
    step = script.compiled(partial(script.minibatch_step, network=network, args=args), args)
    _, batch = gather(agent.params, games, script.draw_key(rng))
    agent, _ = script.update(agent, batch, partial(step, learning_rate=args.learning_rate), rng, args)
    assert_same(jax_setup.to_arrays(agent), folder)
    assert script.play(agent.params, network, args, None).shape == (len(pool),)


def test_a_broken_env_is_cut_at_its_last_good_state():
    before = torch.ones(4, 1), torch.full((4,), 10.0), torch.tensor([1.0, 1, 1, 2])
    obs, rewards = torch.tensor([[2], [np.nan], [2], [2]]), torch.tensor([1, 1, np.inf, 1])
    step = load("fasttd3_playground").end_episodes(
        before, obs, rewards, torch.tensor([False, True, False, True]), time_limit=3
    )
    assert step["next_obs"].flatten().tolist() == [2, 1, 1, 2] and step["returns"].tolist() == [11, 10, 10, 11]
    assert step["ended"].tolist() == [False, True, True, True]
    assert step["terminated"].tolist() == [False, False, False, True]  # a termination at the time limit stays one
