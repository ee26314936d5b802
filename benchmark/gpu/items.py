"""The queue, in order. A new script adds a line to CHECKS, and an item for what it should show on a GPU."""

from typing import NamedTuple


class Item(NamedTuple):
    name: str
    script: str  # its result is for one version of this file in cleanrl/
    measure: str  # a function in gpu/checks.py or gpu/measures.py
    modules: tuple[str, ...]  # without one of these, it is skipped
    flags: str = ""
    tiny: str = ""  # further flags for a rehearsal
    lengths: tuple[int, ...] = ()  # a check's --total-timesteps, or the transitions that compile a timed run...
    tiny_lengths: tuple[int, ...] = ()  # ...and for a rehearsal, if they differ
    goal: float = 0.0  # the return at which training stops, or the rate, ratio or cost to reach
    seconds: float = 900  # its time limit in one call, without the wait for its turn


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
PICTURES = "--env-id benchmark.speed.image_tasks:CameraAndSpeed-v0 --frame-stack 2 --random-shift 1"
LOCOMOTION = "--num-envs 8 --num-steps 8 --update-epochs 1"
OWN_ROBOT = "--num-envs 4 --num-steps 8 --num-minibatches 2 --update-epochs 1"
CHECKS = {  # script: modules, flags, and --total-timesteps for at least two iterations that learn, to resume between
    "fasttd3_playground": (PLAYGROUND, f"{FASTTD3} --env-id CartpoleBalance", 16),
    "ppo_playground_jax": (PLAYGROUND + JAX, BRAX, 4096),
    "ppo_playground": (PLAYGROUND, BRAX, 4096),
    "ppo_playground_slm_lab": (PLAYGROUND, BRAX, 4096),
    "sac_playground": (PLAYGROUND, "--preset fast --learning-starts 512", 832),
    "flashsac_playground": (PLAYGROUND, f"{FLASHSAC} --no-amp --env-id CartpoleBalance", 280),
    "ppo_locomotion": (PLAYGROUND, LOCOMOTION, 128),
    "ppo_own_robot": (("mujoco", "warp"), OWN_ROBOT, 64),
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
    "ppo_pixels": (GYMNASIUM, f"{PICTURES} --num-steps 16 --update-epochs 1", 256),
    "ppo": (GYMNASIUM, CARTPOLES, 256),
    "ppo_lstm": (GYMNASIUM, CARTPOLES, 512),
    "pqn": (GYMNASIUM, CARTPOLES, 256),
    "dqn": (GYMNASIUM, "--learning-starts 200", 260),
}

GO1 = "--env-id Go1JoystickFlatTerrain"
G1 = "--env-id G1JoystickFlatTerrain"
CHEETAH_RUN = "--env-id CheetahRun"
PONG = "--env-id Pong-v5"
WARP = "--env-backend warp"
HALF_CHEETAH = "--env-id HalfCheetah-v4"
SOON = "--env-id CartpoleBalance --max-episode-steps 20"  # a task that a CPU compiles in seconds
# On so few samples the critic diverges at the published learning rate.
FEW_SAMPLES = "--num-envs 4 --unroll-length 4 --batch-size 2 --num-minibatches 2 --learning-rate 1e-6"
TINY = {  # script: the flags and the `tiny_lengths` of a rehearsal
    "ppo_playground_jax": (f"{SOON} {FEW_SAMPLES}", 16),
    "fasttd3_playground": (f"{FASTTD3} {SOON}", 512),
    "flashsac_playground": (f"{FLASHSAC} --no-amp {SOON}", 280),
    "flashsac_continuous_action": (f"{FLASHSAC} {PENDULUMS}", 280),
    "ppo_locomotion": ("--num-envs 8 --num-steps 8 --update-epochs 1 --max-episode-steps 20", 64),
    "ppo_own_robot": (f"{OWN_ROBOT} --env-backend warp --max-episode-steps 20", 32),
    "ppo_atari_envpool": ("--num-envs 2 --num-steps 8 --update-epochs 1 --max-episode-steps 20", 16),
    "rpo_continuous_action": (PPO, 128),
}
WARM = {  # script: the transitions after which it has learnt for a few iterations, at its published sizes
    "ppo_playground_jax": 2 * 163_840,
    "fasttd3_playground": 20 * 1024,
    "flashsac_playground": 108 * 1024,
    "flashsac_continuous_action": 10_016,
    "ppo_locomotion": 2 * 49_152,
    "ppo_own_robot": 2 * 98_304,
    "ppo_atari_envpool": 3 * 1024,
    "rpo_continuous_action": 2 * 2048,
}
OFF_POLICY = ("ddpg_continuous_action", "ddpg_jax", "td3_continuous_action", "sac_continuous_action")
TINY |= dict.fromkeys(OFF_POLICY, (DDPG, 270))
WARM |= dict.fromkeys(OFF_POLICY, 520)
EARLIER_FASTTD3 = 82_915  # steps/s on MJX and an H100, with the simulator and the update taking turns
LEANRL_PONG = 6809  # steps/s on an H100, from github.com/pytorch-labs/LeanRL


def _timed(name: str, script: str, measure: str, flags: str, goal: float = 0, more_tiny: str = "") -> Item:
    tiny, tiny_length = TINY[script]
    modules = CHECKS[script][0] + ("warp",) * (WARP in flags)
    lengths = (WARM[script],), (tiny_length,)
    return Item(name, script, measure, modules, flags, f"{tiny} {more_tiny}", *lengths, goal)


def _learning(name: str, script: str, flags: str, goal: float) -> Item:
    length = 32 if script == "fasttd3_playground" else 3 * TINY[script][1]  # FastTD3 counts iterations
    tiny = f"--total-timesteps {length} --eval-episodes 2"
    return _timed(f"learn_{name}", script, "learn", flags, goal, tiny)._replace(seconds=1800)


def _cheetahs(name: str, measure: str, flags: str) -> Item:
    return _timed(name, "fasttd3_playground", measure, f"{CHEETAH_RUN} {flags}", 1.6 * EARLIER_FASTTD3)


def _walking(robot: str, file: str, seconds: float) -> Item:
    tiny = "--total-timesteps 256 --eval-episodes 2"
    return _timed(f"walk_{robot}", "ppo_own_robot", "walk", f"--robot {file}", seconds, tiny)


def _bridge(robot: str, task: str, backend: str, count: int) -> Item:
    flags = f"{task} --env-backend {backend} --num-envs {count}"
    modules = PLAYGROUND + ("warp",) * (backend == "warp")
    name = f"bridge_{robot}_{backend}_{count}"
    return Item(name, "fasttd3_playground", "bridge_cost", modules, flags, f"{SOON} --num-envs 4", goal=0.1)


_QUEUE = [
    Item("check_warp", "fasttd3_playground", "warp_agrees", (*PLAYGROUND, "warp")),
    *(
        _bridge(robot, task, backend, count)
        for backend in ("warp", "jax")
        for robot, task in (("go1", GO1), ("g1", G1))
        for count in (1024, 8192)
    ),
    _walking("g1", "unitree_g1/scene_mjx.xml", 120),
    _walking("go1", "unitree_go1/scene.xml", 30),
    _timed("speed_ppo_go1", "ppo_playground_jax", "against_brax", f"{GO1} {WARP}", 1.3),
    _learning("ppo_go1", "ppo_playground_jax", f"{GO1} {WARP} --eval-interval 1e7", 25),
    _cheetahs("speed_fasttd3", "rate", ""),
    _cheetahs("speed_fasttd3_overlap", "rate", "--overlap"),
    _cheetahs("speed_fasttd3_warp", "rate", f"--overlap {WARP}"),
    _cheetahs("speed_fasttd3_padded", "padded_rate", f"--overlap {WARP}"),
    _learning("fasttd3_cheetah", "fasttd3_playground", f"{CHEETAH_RUN} {WARP} --overlap --eval-interval 2000", 800),
    _timed("speed_pong", "ppo_atari_envpool", "rate", PONG, LEANRL_PONG),
    _learning("pong", "ppo_atari_envpool", f"{PONG} --preset fast --eval-interval 5e5", 18),
    _learning("locomotion_go1", "ppo_locomotion", f"{WARP} --eval-interval 5e6", 28),
    _learning("flashsac_g1", "flashsac_playground", f"{G1} {WARP} --overlap --eval-interval 5e6", 30),
    _learning("fasttd3_g1", "fasttd3_playground", f"{G1} {WARP} --overlap", 30),
    Item("check_bridge", "fasttd3_playground", "bridge", ("jax",), seconds=120),
    *(Item(f"check_{name}", name, "agree", *check[:2], lengths=check[2:]) for name, check in CHECKS.items()),
    _timed("cpu_rpo_continuous_action", "rpo_continuous_action", "against_cpu", HALF_CHEETAH),
    *(_timed(f"cpu_{name}", name, "against_cpu", f"{HALF_CHEETAH} --learning-starts 500") for name in OFF_POLICY),
    _learning("fasttd3_go1", "fasttd3_playground", f"{GO1} {WARP} --overlap --eval-interval 2000", 25),
    _learning("flashsac_go1", "flashsac_playground", f"{GO1} {WARP} --overlap --eval-interval 2.5e6", 25),
    _learning("flashsac_halfcheetah", "flashsac_continuous_action", f"{HALF_CHEETAH} --eval-interval 25000", 9600),
]
ITEMS = {item.name: item for item in _QUEUE}
