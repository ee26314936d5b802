"""Edits of many kinds, as a researcher would write them. Each is (text, its replacement), or a definition to add."""

from textwrap import dedent, indent
from typing import NamedTuple

RPO, SAC, DQN, JAX = "rpo_continuous_action", "sac_continuous_action", "dqn", "ddpg_jax"
OFF_POLICY = "--learning-starts 32 --total-timesteps 64 --checkpoint-interval 0"
FLAGS = {RPO: "--learning-rate 3e-3", SAC: OFF_POLICY, JAX: OFF_POLICY, DQN: "--learning-starts 16"}
STOP_AT = {RPO: 4, SAC: 26, JAX: 26, DQN: 9}  # an iteration after the run's middle, where several edits act


class Edit(NamedTuple):
    script: str
    changes: list[tuple[str, str]]
    before: str = ""


def lines(code, depth):
    return indent(dedent(code).strip("\n") + "\n", "    " * depth)


def after(anchor, code, depth=1):
    return anchor + "\n", anchor + "\n" + lines(code, depth)


def before_run(code):
    return "\n    with Run(", lines(code, 1) + "\n    with Run("


def in_loop(code):
    return after(" in run.iterations(args.checkpoint_interval):", code, 3)


ADAM = "optim.Adam(agent.parameters(), args.learning_rate, epsilon=1e-5)"
DESCEND = "    optim.descend(optimiser, loss, args.max_grad_norm)\n"
ANNEAL = "            optim.set_learning_rate(optimiser, learning_rate)\n"
LOG_STD = "        self.log_std = nn.Parameter(torch.zeros(action_size))"
ACT = "    actions = policy.actor(obs) + noise\n"
RPO_LOSS = "    loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss"
BY_HAND = lines(
    """
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimiser.step()
    """,
    1,
)
RND = after(
    LOG_STD,
    """
    self.rnd_target = nn.Linear(obs_size, 4).requires_grad_(False)
    self.predictor = nn.Linear(obs_size, 4)
    self.rnd_adam = torch.optim.Adam(self.predictor.parameters(), 1e-2)
    """,
    2,
)
RND_LOSS = '(agent.predictor(batch["obs"]) - agent.rnd_target(batch["obs"])).square().mean()'
CRITIC = "        self.network = mlp(obs_size + action_size, args.hidden_size, 1)\n"
SAMPLE = "        rows = rng.integers(len(self), size=shape)\n"
RING = '        super().__init__(size, {**vectors, "rewards": (), "terminated": ()})'
PRIORITIES = [
    after(RING, "self.priorities = np.zeros(size)\nself.largest = 1.0", 2),
    (
        "        self.written += count\n",
        "        self.priorities[start : start + count] = self.largest\n        self.written += count\n",
    ),
    (
        SAMPLE,
        lines(
            """
            weights = self.priorities[: len(self)]
            rows = rng.choice(len(self), size=shape, p=weights / weights.sum())
            self.priorities[rows] = 0.1 + abs(self.columns["rewards"][rows])
            self.largest = max(self.largest, self.priorities.max())
            """,
            2,
        ),
    ),
]
JAX_TARGET = 'return batch["rewards"] + args.gamma'

EDITS = {
    # Optimisers
    "torch_adam_by_hand": Edit(
        RPO, [(ADAM, "torch.optim.Adam(agent.parameters(), 1e-3, (0.5, 0.9))"), (DESCEND, BY_HAND)]
    ),
    "sgd_in_adams_place": Edit(RPO, [(ADAM, "torch.optim.SGD(agent.parameters(), 1e-3, momentum=0.9)")]),
    "our_adam_by_hand": Edit(RPO, [("epsilon=1e-5", "betas=(0.5, 0.9)"), (DESCEND, BY_HAND)]),
    "scheduler": Edit(
        RPO,
        [
            before_run('state["schedule"] = schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, 8)'),
            (ANNEAL, "            schedule.step()\n"),
        ],
    ),
    "accumulated_gradients": Edit(
        RPO,
        [
            after(LOG_STD, "self.calls = 0", 2),
            (
                DESCEND,
                lines(
                    """
                    loss.backward()
                    agent.calls = (agent.calls + 1) % 3
                    if agent.calls == 0:
                        optimiser.step()
                        optimiser.zero_grad()
                    """,
                    1,
                ),
            ),
        ],
    ),
    "rnd": Edit(
        RPO,
        [
            RND,
            (
                DESCEND,
                DESCEND + lines(f"agent.rnd_adam.zero_grad()\n{RND_LOSS}.backward()\nagent.rnd_adam.step()", 1),
            ),
        ],
    ),
    "two_losses_then_two_steps": Edit(
        RPO,
        [
            RND,
            ('        "entropy": entropy,\n', f'        "entropy": entropy,\n        "rnd_loss": {RND_LOSS},\n'),
            (DESCEND, DESCEND + '    optim.descend(agent.rnd_adam, metrics["rnd_loss"])\n'),
        ],
    ),
    "gradient_penalty": Edit(
        RPO,
        [
            after(
                RPO_LOSS,
                """
                inputs = batch["obs"].detach().requires_grad_()
                (slopes,) = torch.autograd.grad(agent.critic(inputs).sum(), inputs, create_graph=True)
                loss = loss + slopes.square().sum(-1).mean()
                """,
            )
        ],
    ),
    # Random numbers
    "noise_in_the_loss": Edit(RPO, [('batch["mean_noise"]  #', "0.3 * torch.randn_like(mean) * torch.rand(())  #")]),
    "numpys_noise": Edit(RPO, [('batch["mean_noise"]  #', "torch.from_numpy(np.random.rand(1)).float()  #")]),
    "dropout_in_the_actor": Edit(RPO, [("layers[1], nn.Tanh(),", "layers[1], nn.Tanh(), nn.Dropout(0.2),")]),
    "droq": Edit(
        SAC,
        [
            (
                CRITIC,
                CRITIC
                + lines(
                    "self.network.insert(1, nn.Dropout(0.1))\nself.network.insert(2, nn.LayerNorm(args.hidden_size))", 2
                ),
            )
        ],
    ),
    # Values that change
    "closure": Edit(
        RPO,
        [(ACT, "    actions = policy.actor(obs) + WIDTH() * noise\n"), in_loop("SET_WIDTH(1 - progress)")],
        """
        def knob(value):
            def turn(new):
                nonlocal value
                value = new

            return lambda: value, turn

        WIDTH, SET_WIDTH = knob(1.0)
        """,
    ),
    "another_modules_attribute": Edit(
        RPO,
        [(ACT, "    actions = policy.actor(obs) + knobs.scale * noise\n"), in_loop("knobs.scale = 1 - progress")],
        "import knobs",
    ),
    "swapped_activation": Edit(
        RPO,
        [
            in_loop(
                """
                if progress >= 0.5 and isinstance(agent.critic[1], nn.Tanh):
                    agent.critic[1] = nn.ReLU()
                """
            )
        ],
    ),
    "forward_hook": Edit(
        RPO,
        [
            in_loop("hook = policy.actor.register_forward_hook(shifted) if progress >= 0.3 else None"),
            ("            run.log({", "            hook and hook.remove()\n            run.log({"),
        ],
        "def shifted(module, inputs, output):\n    return output + 1",
    ),
    "frozen_layer": Edit(RPO, [in_loop("if run.step == 32:\n    agent.critic[0].requires_grad_(False)")]),
    "annealed_attribute_of_the_policy": Edit(
        RPO,
        [
            ("        self.mean = nn.Buffer(", "        self.gain = 1.0\n        self.mean = nn.Buffer("),
            ("self.scale * actions)", "self.scale * self.gain * actions)"),
            in_loop("policy.gain *= 2"),
        ],
    ),
    "python_branch_on_a_tensor": Edit(
        DQN,
        [
            after(
                "    loss, metrics = compute_loss(agent, batch, args)",
                "if loss.item() > 1:\n    loss = loss + agent.q[0].weight.abs().sum()",
            )
        ],
    ),
    # State
    "new_agent": Edit(
        RPO,
        [in_loop(f"if run.step == 32:\n    agent = Agent(obs_size, action_size, args)\n    optimiser = {ADAM}")],
    ),
    "new_agent_off_policy": Edit(SAC, [in_loop("if run.step == 40:\n    agent = Agent(obs_size, low, high, args)")]),
    "shrink_and_perturb": Edit(
        DQN,
        [
            in_loop(
                """
                if run.due(32) or run.step == 40:
                    for weight in agent.parameters():
                        weight.data.mul_(0.8).add_(0.1 * torch.randn_like(weight))
                """
            )
        ],
    ),
    "priorities": Edit(SAC, PRIORITIES),
    "optimiser_on_the_agent": Edit(
        DQN, [("optim.Adam(q.parameters(), args.learning_rate)", "torch.optim.RMSprop(q.parameters(), 1e-2)")]
    ),
    "batch_norm": Edit(
        SAC,
        [
            (
                "2 * len(low))  # the means, then the deviations\n",
                "2 * len(low))\n        self.network.insert(0, nn.BatchNorm1d(obs_size))\n",
            ),
            (
                "    return draw_actions(actor, *inputs).cpu()",
                "    actions = draw_actions(actor.eval(), *inputs)\n    actor.train()\n    return actions.cpu()",
            ),
        ],
    ),
    "plain_object": Edit(
        DQN,
        [
            before_run('state["novelty"] = novelty = Novelty()'),
            ("            epsilon = epsilon_at(progress, args)\n", "            epsilon = novelty(obs)\n"),
        ],
        """
        import collections, random

        class Novelty:
            def __init__(self):
                self.visits = collections.defaultdict(int)
                self.recent = collections.deque(maxlen=3)
                self.dice = random.Random(0)

            def __call__(self, obs):
                self.visits[bool(obs[0, 0] > 0)] += 1
                self.recent.append(self.dice.random() / max(self.visits.values()))
                return sum(self.recent)
        """,
    ),
    "gymnasiums_reward_scaling": Edit(
        RPO, [("    return env\n", "    return gym.wrappers.NormalizeReward(env) if training else env\n")]
    ),
    # JAX
    "jax_another_modules_attribute": Edit(
        JAX,
        [
            (JAX_TARGET, 'return knobs.scale * batch["rewards"] + args.gamma'),
            in_loop("knobs.scale = 1 if run.step < 40 else -1"),
        ],
        "import knobs",
    ),
    "jax_array_written_to": Edit(
        JAX,
        [(JAX_TARGET, 'return SIGN * batch["rewards"] + args.gamma'), in_loop("SIGN[:] = 1 if run.step < 40 else -1")],
        "SIGN = np.ones(1, np.float32)",
    ),
    "jax_flag_on_a_schedule": Edit(JAX, [in_loop("args.tau = run.step / 100")]),
    "jax_priorities": Edit(JAX, PRIORITIES),
    "jax_reset": Edit(JAX, [in_loop("if run.step == 40:\n    agent.value = initial_state(obs_size, low, high, args)")]),
}
