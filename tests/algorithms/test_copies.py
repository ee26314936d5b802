"""An edit to a copy of a script does what it appears to do."""

import re
import shutil
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from copies import PLAYGROUND, TORCH, each_gymnasium_script, new_flag, use_backend, wrapping
from helpers import ROOT, evaluate, only_run, read_json, resume, same_weights, scalars, stopping, weights
from scripts import TINY, launcher, load, quick_for

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError

SEVERAL = "--env-id Pendulum-v1 --num-envs 2 --env-backend auto --num-workers 0"
BONUS = """
class Bonus(gym.RewardWrapper):
    paid = 0

    def reward(self, reward):
        Bonus.paid += 1
        return reward + 100
"""


def backend(folder):
    return read_json(folder / "config.json")["backend"]


@each_gymnasium_script
def test_every_training_step_passes_a_wrapper_whose_shaping_stays_out_of_the_scores(name, copy_of, tmp_path, capsys):
    edit = wrapping("if training and args.bonus:", "    env = Bonus(env)")
    script = copy_of(name, new_flag("bonus: bool = False"), edit, before=BONUS)
    train = partial(launcher(name, script).train, tmp_path)
    assert backend(train(SEVERAL)) == "envpool" and script.Bonus.paid == 0
    shaped = train(f"{SEVERAL} --bonus")
    assert backend(shaped) == "gymnasium" and "make_env adds Bonus" in capsys.readouterr().out
    assert script.Bonus.paid == read_json(shaped / "result.json")["steps"]
    plain = train(f"{SEVERAL} --env-backend gymnasium")
    first_episodes = [scalars(folder, "charts/episodic_return")[0] for folder in (shaped, plain)]
    assert first_episodes[0] == pytest.approx(first_episodes[1], rel=1e-2) and not same_weights(shaped, plain)
    with pytest.raises(UserError, match="envpool cannot be used, since make_env adds Bonus"):
        train(f"{SEVERAL} --bonus --env-backend envpool")


@each_gymnasium_script
def test_make_env_can_return_any_env_and_wrappers_see_the_time_limit(name, copy_of, tmp_path):
    own = copy_of(name, wrapping("import toy_envs", "return toy_envs.Counter()"))
    folder = launcher(name, own).train(tmp_path, f"{SEVERAL} --max-episode-steps 3")
    assert {x for _, x in scalars(folder, "charts/episodic_return")} == {6} and evaluate(own, folder)[
        "eval_return"
    ] == 6
    aware = copy_of(name, wrapping("env = gym.wrappers.TimeAwareObservation(env)", "env = Bonus(env)"), before=BONUS)
    folder = launcher(name, aware).train(tmp_path, SEVERAL)
    assert any(x.shape[-1:] == (4,) or x.shape[:1] == (4,) for x in weights(folder).values())
    assert evaluate(aware, folder)["eval_return"] == read_json(folder / "result.json")["eval_return"] < 0


@each_gymnasium_script
def test_any_vector_env_can_take_the_bridges_place(name, copy_of, tmp_path):
    make = "[lambda: make_env(args.env_id, None, args, True)] * args.num_envs"
    envs = f"gym.vector.SyncVectorEnv({make}, autoreset_mode=MODE)"
    envs = f"ToTorch({envs}, device)" if name.startswith(("fasttd3", "flashsac")) else envs
    bridge = re.search(r"gym_vector\.training_envs\(.*", (ROOT / f"cleanrl/{name}.py").read_text())[0]
    before = "from cleanrl_utils.envs.tensors import ToTorch\nMODE = 'SameStep'"
    script = copy_of(name, (bridge, envs), before=before)
    flags = "--env-id toy_envs:Counter-v0 --num-envs 2 --max-episode-steps 3"
    folder = launcher(name, script).train(tmp_path / "runs", flags)
    assert scalars(folder, "charts/episodic_return")[:4] == [(5, 6), (6, 6), (11, 6), (12, 6)]
    resume(script, folder, "--total-timesteps 128")
    if "ppo" not in name and "rpo" not in name:
        pieces = storage.load_tree(folder / "checkpoint.npz")["state"]["replay"]["pieces"]
        assert (np.concatenate(pieces["next_obs"]) - np.concatenate(pieces["obs"]) == [0, 1]).all()
    script.MODE = "NextStep"
    with pytest.raises(UserError, match="SAME_STEP"):
        launcher(name, script).train(tmp_path / "runs", flags)


PLAYGROUND_BONUS = """
class Bonus:
    def __init__(self, env):
        self.env, self.amount = env, 100.0

    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=state.reward + self.amount)

    def __getattr__(self, name):
        return getattr(self.env, name)
"""


@pytest.mark.parametrize("name", quick_for("sac_playground", among=PLAYGROUND))
def test_a_playground_wrapper_shapes_the_learning_and_not_the_scores(name, copy_of, no_physics, tmp_path):
    script = copy_of(name, wrapping("env = Bonus(env)"), before=PLAYGROUND_BONUS)
    robot = "" if name.endswith("jax") else "--env-id Go1Handstand --eval-episodes 0"
    unscaled = "--no-normalize-v-targets" if name.endswith("slm_lab") else ""
    folder = launcher(name, script).train(tmp_path, f"{robot} {unscaled}")
    if name.startswith("flashsac"):  # it logs nothing on the rewards' own scale
        assert storage.load_tree(folder / "checkpoint.npz")["state"]["explorer"]["scaler.mean"] > 99
    else:
        tag = {"fasttd3": "env_rewards", "sac": "losses/qf_loss", "ppo": "training/v_loss"}[name.split("_")[0]]
        assert scalars(folder, tag)[-1][1] > 99
    result = read_json(folder / "result.json")
    assert abs(result["train_return"]) < 50 and abs(result["eval_return"] or 0) < 50


COUNTS = """
import collections

class Counts(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.visits = collections.Counter()

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.visits[cell := tuple(np.round(obs[:2]).astype(int))] += 1
        return obs, reward + 5 / self.visits[cell], *rest

    def state_dict(self):
        return dict(self.visits)

    def load_state_dict(self, visits):
        self.visits = collections.Counter(visits)
"""


@each_gymnasium_script
def test_a_wrappers_state_survives_resuming(name, copy_of, tmp_path):
    script = copy_of(name, wrapping("env = Counts(env)"), before=COUNTS)
    train = partial(launcher(name, script).train, flags=f"{SEVERAL} --max-episode-steps 3 --eval-episodes 0")
    with stopping(iteration=2 if name.startswith(("ppo", "rpo")) else 8):
        train(tmp_path / "cut")
    assert same_weights(resume(script, only_run(tmp_path / "cut")), train(tmp_path / "whole"))


@pytest.mark.parametrize("name", quick_for(*TORCH, "ddpg_jax"))
def test_added_state_and_a_flag_that_the_loop_changes_survive_resuming(name, copy_of, tmp_path):
    def fresh():
        head = torch.nn.Linear(2, 1)
        return {"head": head, "adam": torch.optim.Adam(head.parameters()), "seen": {}, "log": deque(maxlen=9)}

    def step(mine):
        mine["head"](torch.ones(2)).sum().backward()
        mine["adam"].step()
        mine["seen"][len(mine["seen"]), "a"] = 1
        mine["log"].append(len(mine["log"]))

    source = (ROOT / f"cleanrl/{name}.py").read_text()
    state = re.search(r"\n    state(: .*)? = \{", source)[0]
    loop = re.search(r"        for \w+ in \w+\.iterations\(.*\n", source)[0]
    edits = (state, f'{state}"mine": MINE, '), (loop, f"{loop}            STEP(MINE)\n            args.calls += 1\n")
    script = copy_of(name, new_flag("calls: float = 0.0"), *edits)
    script.MINE, script.STEP = fresh(), step
    with stopping(iteration=2):
        launcher(name, script).train(tmp_path / "runs", "--eval-episodes 0")
    before, script.MINE = script.MINE, fresh()
    args = script.parse_args(["--resume", str(only_run(tmp_path / "runs"))])
    script.STEP = lambda _: 1 / 0  # ends the run as its loop begins
    with pytest.raises(ZeroDivisionError):
        script.train(args)
    after = script.MINE
    assert (after["seen"], after["log"], args.calls) == ({(0, "a"): 1, (1, "a"): 1}, deque([0, 1]), 2)
    torch.testing.assert_close(after["head"].state_dict(), before["head"].state_dict())
    torch.testing.assert_close(after["adam"].state_dict()["state"], before["adam"].state_dict()["state"])


@pytest.mark.parametrize("name", quick_for("rpo_continuous_action", "ddpg_jax", "dqn"))
def test_a_flag_on_a_schedule_takes_effect_without_compiling_each_time(name, copy_of, tracing_only, tmp_path, capsys):
    flag = next(x for x in ("ent_coef", "entropy_cost", "policy_noise", "gamma") if hasattr(load(name).Args, x))
    loop = re.search(r"        for \w+ in \w+\.iterations\(.*\n", (ROOT / f"cleanrl/{name}.py").read_text())[0]
    script = copy_of(name, (loop, f"{loop}            args.{flag} = next(VALUES)\n"))

    def trained(mode, values):
        script.VALUES = iter(values.tolist())
        return weights(launcher(name, script).train(tmp_path, f"--eval-episodes 0 {mode}"))

    def distance(first, second):
        return max(
            np.abs(first[key].astype(float) - second[key]).max() for key in first if np.isfinite(first[key]).all()
        )

    schedule = 0.9 * 0.6 ** np.arange(99)
    if name in TORCH or name == "ddpg_jax":
        expected, frozen = (trained("--no-compile", x) for x in (schedule, np.full(99, 0.9)))
        assert distance(trained("--compile", schedule), expected) < 0.1 * distance(frozen, expected)
    else:  # these are far slower eagerly
        assert distance(trained("", schedule), trained("", np.full(99, 0.9))) > 1e-5
    errors = capsys.readouterr().err
    assert "eagerly" not in errors and errors.count("again") <= 4


@pytest.mark.parametrize("name", quick_for("ppo", among=[name for name in TORCH if name != "ppo_lstm"]))
def test_every_float_flag_but_tau_stays_compiled_on_a_schedule(name, copy_of, monkeypatch, tmp_path, capsys):
    use_backend("aot_eager_decomp_partition", monkeypatch)  # Inductor's decompositions decide what can be an input
    loop = re.search(r"        for \w+ in \w+\.iterations\(.*\n", (ROOT / f"cleanrl/{name}.py").read_text())[0]
    script = copy_of(name, (loop, f"{loop}            decay(args)\n"))

    def decay(args):
        for flag, value in vars(args).items():
            if isinstance(value, float) and not flag.endswith("tau"):
                setattr(args, flag, 0.999 * value)

    script.decay = decay
    fixed_alpha = "--no-autotune" if name.startswith("sac") else ""
    launcher(name, script).train(tmp_path, f"--eval-episodes 0 --compile {fixed_alpha}")
    again = re.findall(r"(\w+) is compiled again", capsys.readouterr().err)
    assert 1 <= max(map(again.count, again)) <= 2


@pytest.mark.parametrize("name", TORCH)
def test_a_head_that_no_loss_uses_is_left_alone(name, copy_of, tmp_path):
    spare = "        super().__init__()\n        self.spare = nn.Parameter(torch.ones(3))\n"
    folder = launcher(name, copy_of(name, ("        super().__init__()\n", spare))).train(tmp_path, "--eval-episodes 0")
    spares = [x for key, x in weights(folder).items() if key.endswith("spare")]
    assert spares and all((x == 1).all() for x in spares)


def test_the_stock_script_does_not_take_over_an_edited_copys_run(copy_of, tmp_path, capsys):
    name = "rpo_continuous_action"
    script = copy_of(name, ("nn.Tanh()", "nn.ReLU()"))
    folder = launcher(name, script).train(tmp_path / "runs")
    before = (folder / "checkpoint.npz").read_bytes()
    with pytest.raises(UserError, match=f"use {script.__name__}.py"):
        resume(load(name), folder, "--total-timesteps 128")
    evaluate(load(name), folder)
    assert f"trained by {script.__name__}.py" in capsys.readouterr().err
    assert (folder / "checkpoint.npz").read_bytes() == before

    twin = copy_of(name, ("nn.Tanh()", "nn.ReLU()"))  # another name for the same code
    resume(twin, folder, "--total-timesteps 112")
    assert capsys.readouterr().err == ""
    shutil.copy(load(name).__file__, twin.__file__)
    resume(twin, folder, "--total-timesteps 128")
    assert "has been edited since" in capsys.readouterr().err
    assert ["ReLU" in (folder / f"{twin.__name__}{end}").read_text() for end in (".py", ".2.py")] == [True, False]
    with pytest.raises(UserError, match=f"use {twin.__name__}.py"):
        resume(script, folder, "--total-timesteps 144")


@pytest.mark.parametrize("name", TINY)
def test_a_users_flag_is_not_taken_over_by_an_alias(name, copy_of):
    edits = [new_flag(x) for x in ("episode_length: int = 0", "project: bool = True", "impl: str = 'a'")]
    args = copy_of(name, *edits).parse_args(["--episode-length", "7", "--no-project", "--impl", "b"])
    stock = load(name).parse_args([])
    assert (args.episode_length, args.project, args.impl) == (7, False, "b")
    assert (args.max_episode_steps, args.wandb_project_name) == (stock.max_episode_steps, stock.wandb_project_name)
    assert load(name).parse_args(["--episode_length", "7", "--project", "p"]).max_episode_steps == 7
