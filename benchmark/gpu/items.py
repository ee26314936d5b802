"""The queue, in order. A new script adds a line to CHECKS, and an item for what it should show on a GPU."""

from typing import NamedTuple


class Item(NamedTuple):
    name: str
    script: str  # its result is for one version of this file in cleanrl/
    measure: str  # a function in gpu/checks.py or gpu/measures.py
    modules: tuple[str, ...]  # without one of these, it is skipped
    flags: str = ""
    tiny: str = ""  # further flags for a rehearsal
    lengths: tuple[int, ...] = ()  # values of --total-timesteps, as `measure` describes them...
    tiny_lengths: tuple[int, ...] = ()  # ...and for a rehearsal, if they differ
    goal: float = 0.0  # the evaluation's return at which training stops
    seconds: float = 540  # its time limit in one call, without the wait for its turn


GYMNASIUM = ("gymnasium",)
JAX = ("jax", "flax", "optax")
PLAYGROUND = ("jax", "mujoco_playground")
PPO = "--env-id Pendulum-v1 --env-backend gymnasium --num-steps 128 --num-minibatches 2 --update-epochs 2"
DDPG = "--env-id Pendulum-v1 --learning-starts 256"
BRAX = "--preset fast --unroll-length 8 --num-updates-per-batch 1"
FASTTD3 = "--preset fast --no-amp --no-bf16"  # mixed precision would hide a difference; see tests/test_cuda.py
FLASHSAC = "--preset fast --no-bf16 --num-envs 4 --learning-starts 256"
PENDULUMS = "--env-id Pendulum-v1 --env-backend gymnasium --num-workers 0"
CARTPOLES = "--env-backend gymnasium --num-steps 32 --update-epochs 2"
LOCOMOTION = "--env-backend jax --num-envs 8 --num-steps 8 --update-epochs 1"
CHECKS = {  # script: modules, flags, and --total-timesteps for at least two iterations that learn, to resume between
    "fasttd3_playground": (PLAYGROUND, f"{FASTTD3} --env-id CartpoleBalance", 16),
    "ppo_playground_jax": (PLAYGROUND + JAX, BRAX, 4096),
    "ppo_playground": (PLAYGROUND, BRAX, 4096),
    "ppo_playground_slm_lab": (PLAYGROUND, BRAX, 4096),
    "sac_playground": (PLAYGROUND, "--preset fast --learning-starts 512", 832),
    "flashsac_playground": (PLAYGROUND, f"{FLASHSAC} --no-amp --env-id CartpoleBalance", 280),
    "ppo_locomotion": (PLAYGROUND, LOCOMOTION, 128),
    "fasttd3_continuous_action": (GYMNASIUM, f"{FASTTD3} {PENDULUMS}", 16),
    "flashsac_continuous_action": (GYMNASIUM, f"{FLASHSAC} {PENDULUMS}", 280),
    "fasttd3_multitask": (("envpool",), f"{FASTTD3} --num-envs 10", 16),
    "ppo_atari_envpool_xla_jax": (("envpool", *JAX), "--num-steps 8 --update-epochs 1", 128),
    "ppo_continuous_action": (GYMNASIUM, PPO, 256),
    "rpo_continuous_action": (GYMNASIUM, PPO, 256),
    "ddpg_continuous_action": (GYMNASIUM, DDPG, 266),
    "ddpg_jax": (GYMNASIUM + JAX, DDPG, 266),
    "td3_continuous_action": (GYMNASIUM, DDPG, 266),
    "sac_continuous_action": (GYMNASIUM, DDPG, 266),
    "ppo_atari_envpool": (("envpool",), "--num-steps 8 --update-epochs 1", 128),
    "ppo": (GYMNASIUM, CARTPOLES, 256),
    "ppo_lstm": (GYMNASIUM, CARTPOLES, 512),
    "pqn": (GYMNASIUM, CARTPOLES, 256),
    "dqn": (GYMNASIUM, "--learning-starts 200", 260),
}

GO1 = "--env-id Go1JoystickFlatTerrain"
SOON = "--env-id CartpoleBalance --max-episode-steps 20"  # a task that a CPU compiles in seconds
TINY_PPO = "--num-envs 4 --unroll-length 4 --batch-size 2 --num-minibatches 2 --num-updates-per-batch 1"
TINY_FASTTD3 = f"{FASTTD3} {SOON}"
CHEETAH = "--env-id HalfCheetah-v4"
OFF_POLICY = f"{CHEETAH} --learning-starts 500"


def _fasttd3_speed(name: str, mode: str) -> Item:
    flags = f"--env-id CheetahRun --compile-mode {mode}"
    return Item(name, "fasttd3_playground", "fasttd3_speed", PLAYGROUND, flags, TINY_FASTTD3, seconds=900)


def _learning(name: str, script: str, flags: str, tiny: str, first: int, goal: float, tiny_first: int) -> Item:
    modules = PLAYGROUND + JAX * script.endswith("jax")
    return Item(name, script, "learn", modules, flags, tiny, (first,), (tiny_first,), goal, seconds=1200)


def _against_cpu(script: str, flags: str, steps: int, tiny: str, tiny_steps: int) -> Item:
    modules = ("mujoco", *JAX * script.endswith("jax"))
    return Item(f"cpu_{script}", script, "against_cpu", modules, flags, tiny, (steps,), (tiny_steps,))


_QUEUE = [
    Item("check_bridge", "fasttd3_playground", "bridge", ("jax",), seconds=120),
    *(Item(f"check_{name}", name, "agree", *check[:2], lengths=check[2:]) for name, check in CHECKS.items()),
    _fasttd3_speed("speed_fasttd3", "reduce-overhead"),
    Item("speed_ppo_go1", "ppo_playground_jax", "against_simulator", PLAYGROUND + JAX, GO1, TINY_PPO, seconds=600),
    _learning(
        "learn_ppo_go1",
        "ppo_playground_jax",
        f"{GO1} --eval-interval 5e6",
        f"{TINY_PPO} {SOON} --total-timesteps 64 --num-eval-envs 2",
        first=163_840,
        tiny_first=16,
        goal=25,
    ),
    *(
        _learning(
            f"learn_fasttd3_{name}",
            "fasttd3_playground",
            f"{task} --eval-interval 2000",
            f"{TINY_FASTTD3} --total-timesteps 32",
            first=16,
            tiny_first=16,
            goal=goal,
        )
        for name, task, goal in (("cheetah", "--env-id CheetahRun", 800), ("go1", GO1, 25))
    ),
    _learning(
        "learn_locomotion_go1",
        "ppo_locomotion",
        "--eval-interval 2.5e6",
        f"{LOCOMOTION} --max-episode-steps 20 --total-timesteps 192 --eval-episodes 2",
        first=49_152,
        tiny_first=64,
        goal=28,
    ),
    _against_cpu("rpo_continuous_action", CHEETAH, 10_240, PPO, 512),
    *(
        _against_cpu(script, OFF_POLICY, 3000, DDPG, 600)
        for script in ("ddpg_continuous_action", "ddpg_jax", "td3_continuous_action", "sac_continuous_action")
    ),
    _learning(
        "learn_flashsac_go1",
        "flashsac_playground",
        f"{GO1} --eval-interval 2.5e6",
        f"{FLASHSAC} --no-amp {SOON} --total-timesteps 320",
        first=110_592,
        tiny_first=280,
        goal=25,
    ),
    Item(
        "learn_flashsac_halfcheetah",
        "flashsac_continuous_action",
        "learn",
        ("mujoco",),
        f"{CHEETAH} --eval-interval 25000 --eval-episodes 10",
        f"{FLASHSAC} {PENDULUMS} --total-timesteps 320",
        (10_004,),
        (280,),
        goal=9600,
        seconds=1200,
    ),
    Item("warp", "fasttd3_playground", "agree", ("warp",), f"{TINY_FASTTD3} --env-backend warp", lengths=(16,)),
    _fasttd3_speed("speed_fasttd3_autotuned", "max-autotune"),
]
ITEMS = {item.name: item for item in _QUEUE}
