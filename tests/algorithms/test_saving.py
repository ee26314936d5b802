"""What a copy's run cannot save, restore or start from is refused by name. test_edits.py has what it can."""

import numpy as np
import pytest
from copies import each_gymnasium_script, new_flag, wrapping
from edits import ADAM, LOG_STD, OFF_POLICY, PRIORITIES, RING, RPO, SAC, after, before_run, in_loop
from helpers import evaluate, read_json, resume, same_weights, weights
from scripts import launcher, load

from cleanrl_utils import policy, storage
from cleanrl_utils.errors import UserError

STILL = "--learning-rate 1e-12 --eval-episodes 0"


def attributes(folder):
    return storage.load_tree(folder / "checkpoint.npz")["state"]["run"]["attributes"]["values"]


def test_state_that_cannot_be_seen_is_refused_at_the_start(copy_of, tmp_path):
    script = copy_of(SAC, after(RING, "self.tickets = iter(range(9))", 2))
    with pytest.raises(UserError, match=r"replay\.tickets \(a range_iterator\) cannot be saved"):
        launcher(SAC, script).train(tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_a_longer_run_has_a_larger_ring_and_the_same_first_priorities(copy_of, tmp_path):
    tiny = launcher(SAC, copy_of(SAC, *PRIORITIES))
    longer = resume(tiny.script, tiny.train(tmp_path, OFF_POLICY), "--total-timesteps 80")
    whole = tiny.train(tmp_path, f"{OFF_POLICY} --total-timesteps 80")
    np.testing.assert_array_equal(*(attributes(x)["replay", "priorities"] for x in (longer, whole)))


def test_an_array_of_another_size_that_is_not_by_row_is_named(copy_of, tmp_path):
    tiny = launcher(SAC, copy_of(SAC, after(RING, "self.tree = np.zeros(2 * size)", 2)))
    with pytest.raises(UserError, match=r"replay\.tree has shape \(200,\), and was saved with \(192,\)"):
        resume(tiny.script, tiny.train(tmp_path), "--total-timesteps 100")


def test_networks_that_the_loop_adds_are_named_when_saved_and_stop_a_resume(copy_of, tmp_path, capsys):
    script = copy_of(RPO, before_run('state["pool"] = pool = []'), in_loop("pool.append(nn.Linear(1, 1))"))
    folder = launcher(RPO, script).stopped(tmp_path / "runs")
    assert "pool.0 is an object that was made during the run" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"pool\.0 is an object.*make it before the run starts"):
        resume(script, folder)


def test_a_swap_that_a_resume_would_miss_stops_it_and_the_checkpoint_stays(copy_of, tmp_path):
    script = copy_of(RPO, in_loop("if run.step == 16:\n    agent.actor[1] = policy.actor[1] = nn.ReLU()"))
    folder = launcher(RPO, script).stopped(tmp_path / "runs", iteration=3)
    before = (folder / "checkpoint.npz").read_bytes()
    with pytest.raises(UserError, match=r"actor\.1 had become torch's ReLU"):
        resume(script, folder)
    assert (folder / "checkpoint.npz").read_bytes() == before
    with pytest.raises(UserError, match=r"actor\.1 had become torch's ReLU.*load_policy"):
        evaluate(script, folder)


def test_a_buffer_that_stops_being_an_alias_is_not_written_over_the_other(copy_of, tmp_path):
    script = copy_of(
        RPO, after(LOG_STD, "self.old = self.new = nn.Buffer(torch.ones(1))", 2), in_loop("agent.new = agent.new + 1")
    )
    with pytest.raises(UserError, match="shares its memory"):
        resume(script, launcher(RPO, script).stopped(tmp_path / "runs"))


def test_an_entry_that_the_loop_adds_comes_back(copy_of, tmp_path):
    script = copy_of(RPO, in_loop('state["seen"] = [*state.get("seen", []), run.step]'))
    folder = resume(script, launcher(RPO, script).stopped(tmp_path / "runs"))
    assert attributes(folder)["seen",] == [0, 16, 32, 48, 64, 80]


def test_another_name_for_the_agent_is_not_taken_for_it(copy_of, tmp_path):
    script = copy_of(SAC, before_run("best = agent"), in_loop("best = deepcopy(best)"))
    edited, plain = (weights(launcher(SAC, x).train(tmp_path, OFF_POLICY)) for x in (script, load(SAC)))
    assert all(np.array_equal(edited[name], plain[name]) for name in plain)


def test_a_name_that_is_used_again_for_something_else_is_not_followed(copy_of, tmp_path):
    reuse = "state = agent.state_dict()\nmodules = list(agent.modules())\nargs.device = device"
    tiny = launcher(RPO, copy_of(RPO, in_loop(reuse)))
    assert same_weights(resume(tiny.script, tiny.stopped(tmp_path / "cut")), launcher(RPO).train(tmp_path))


def test_a_policy_that_is_left_in_the_old_agent_is_named(copy_of, tmp_path):
    name = "flashsac_continuous_action"
    with pytest.raises(UserError, match="set `policy` again"):
        launcher(
            name,
            copy_of(
                name, ("            learning = ", "            agent = Agent(sizes, args)\n            learning = ")
            ),
        ).train(tmp_path)


def test_a_new_agent_without_a_new_optimiser_is_named(copy_of, tmp_path):
    with pytest.raises(UserError, match="needs a new optimiser"):
        launcher(RPO, copy_of(RPO, in_loop("agent = Agent(obs_size, action_size, args)"))).train(tmp_path)


# --init-from

COUNT = "self.count = nn.Buffer(torch.zeros(1).double())"
GAIN = [
    after(COUNT, "self.head = nn.Module()\nself.head.scale = nn.Buffer(torch.ones(()))", 2),
    before_run('state["rnd"] = rnd = nn.Linear(1, 1)'),
]


def test_a_new_run_takes_a_buffer_whatever_its_name_and_any_added_network(copy_of, tmp_path):
    first = launcher(RPO, copy_of(RPO, *GAIN, in_loop("policy.head.scale += 1\nrnd.bias.data.fill_(7)"))).train(
        tmp_path
    )
    second = launcher(RPO, copy_of(RPO, *GAIN)).train(tmp_path, f"--init-from {first}")
    assert weights(second)["policy.head.scale"] == 7
    assert storage.load_tree(second / "checkpoint.npz")["state"]["rnd"]["bias"] == 7


def test_what_the_script_calls_fresh_stays_fresh_as_do_torchs_optimisers(copy_of, tmp_path):
    edits = ('fresh=("', 'fresh=("agent.critic", "'), (ADAM, "torch.optim.Adam(agent.parameters(), args.learning_rate)")
    tiny = launcher(RPO, copy_of(RPO, *edits))
    first = tiny.train(tmp_path)
    second, new = (tiny.train(tmp_path, f"{STILL} --seed 2 {x}") for x in (f"--init-from {first}", ""))
    np.testing.assert_allclose(*(weights(x)["agent.critic.0.weight"] for x in (second, new)), atol=1e-6)
    np.testing.assert_allclose(*(weights(x)["agent.actor.0.weight"] for x in (second, first)), atol=1e-6)
    assert attributes(second)["modules", "optimiser"]["state"][0]["step"] == 24


@pytest.mark.parametrize(
    ("name", "first", "second", "message"),
    [
        ("ppo", "--norm-obs", "--no-norm-obs", "give --norm-obs$"),
        ("ppo_lstm", "--no-norm-obs", "--norm-obs --gamma 0.5", "give --no-norm-obs$"),
    ],
)
def test_flags_under_which_the_policy_would_act_differently_are_refused(name, first, second, message, tmp_path):
    source = launcher(name).train(tmp_path / "first", first)
    with pytest.raises(UserError, match=message):
        launcher(name).train(tmp_path / "second", f"--init-from {source} {second}")
    assert not (tmp_path / "second").exists()


def test_so_are_a_users_own_flag_and_other_layers(copy_of, tmp_path):
    edits = new_flag("gain: float = 1.0"), ("self.scale * actions)", "self.scale * self.gain * actions)")
    tiny = launcher(
        RPO,
        copy_of(
            RPO,
            *edits,
            ("        self.mean = nn.Buffer(", "        self.gain = args.gain\n        self.mean = nn.Buffer("),
        ),
    )
    source = tiny.train(tmp_path)
    with pytest.raises(UserError, match=r"give --gain 1\.0$"):
        tiny.train(tmp_path, f"--init-from {source} --gain 2 --gamma 0.5")
    with pytest.raises(UserError, match=r"Tanh as its policy's actor\.1, and this script torch's ReLU"):
        launcher(RPO, copy_of(RPO, ("nn.Tanh()", "nn.ReLU()"))).train(tmp_path, f"--init-from {source}")


# Wrappers that learn

WRAPPERS = """
class Centred(gym.ObservationWrapper):
    mean = 0.0

    def observation(self, obs):
        self.mean += 0.1 * (obs - self.mean)
        return obs - self.mean

class Noisy(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rng = np.random.default_rng(0)

    def observation(self, obs):
        return obs + self.rng.normal(size=3).astype(np.float32) + np.random.normal()
"""


@each_gymnasium_script
@pytest.mark.parametrize("wrapper", ["gym.wrappers.NormalizeObservation", "Centred"])
def test_a_wrapper_that_learns_from_observations_is_refused(name, wrapper, copy_of, tmp_path):
    script = copy_of(name, wrapping(f"env = gym.wrappers.ClipAction({wrapper}(env))"), before=WRAPPERS)
    with pytest.raises(UserError, match=f"{wrapper.split('.')[-1]} changes observations.*in the policy"):
        launcher(name, script).train(tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "wrapped", ["Noisy(env)", "gym.wrappers.FrameStackObservation(env, 2)", "Centred(env) if training else env"]
)
def test_noise_stacked_frames_and_a_wrapper_of_training_alone_are_not(wrapped, copy_of, tmp_path):
    folder = launcher(RPO, copy_of(RPO, wrapping(f"env = {wrapped}"), before=WRAPPERS)).train(tmp_path)
    assert read_json(folder / "result.json")["steps"] == 96


def test_evaluating_a_policy_with_dropout_neither_drops_nor_changes_training(copy_of, tmp_path):
    tiny = launcher(RPO, copy_of(RPO, ("layers[1], nn.Tanh(),", "layers[1], nn.Tanh(), nn.Dropout(0.5),")))
    often, never = (tiny.train(tmp_path, flags) for flags in ("--eval-interval 16", "--eval-episodes 0"))
    assert all(np.array_equal(x, weights(never)[name]) for name, x in weights(often).items())
    act = policy.load(often, script=tiny.script.__file__)
    assert act(np.ones(3)) == act(np.ones(3))
