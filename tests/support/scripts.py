"""Every script, with the flags of a tiny run."""

import importlib

import fasttd3_helpers
import helpers
import playground_flags as playground
import pytest

FIXTURES = helpers.ROOT / "tests/format_1"
PPO = f"{helpers.TINY} --env-id Pendulum-v1 --max-episode-steps 10 --hidden-size 8 --checkpoint-interval 32"
DDPG = (
    "--env-id Pendulum-v1 --max-episode-steps 10 --total-timesteps 96 --learning-starts 80 --batch-size 8 "
    "--hidden-size 8 --eval-episodes 2 --checkpoint-interval 32"
)
PLAYGROUND, FASTTD3 = f"{playground.ENVS} --checkpoint-interval 48", f"{fasttd3_helpers.TINY} --save-interval 6"
FORMAT_1 = {  # the scripts of cd6cf31
    "ppo_continuous_action": PPO,
    "rpo_continuous_action": PPO,
    "ddpg_continuous_action": f"{DDPG} --no-compile",
    "ddpg_jax": DDPG,
    "ppo_playground": f"{PLAYGROUND} {playground.PPO} --no-compile",
    "ppo_playground_jax": f"{PLAYGROUND} {playground.PPO}",
    "sac_playground": f"{PLAYGROUND} {playground.SAC} --no-compile",
    "fasttd3_playground": FASTTD3,
    "fasttd3_continuous_action": f"{FASTTD3} --env-id Pendulum-v1 --env-backend gymnasium --num-workers 0",
    "fasttd3_multitask": f"{FASTTD3} --env-id MTBench-meta-world-v2-mt10 --num-envs 10 --num-eval-envs 2",
    "ppo_atari_envpool_xla_jax": (
        "--num-envs 2 --num-steps 8 --num-minibatches 2 --update-epochs 1 --total-timesteps 48 "
        "--max-episode-steps 10 --eval-episodes 2 --checkpoint-interval 32"
    ),
}
FLASHSAC = (
    "--no-compile --max-episode-steps 10 --total-timesteps 96 --learning-starts 80 --batch-size 8 --eval-episodes 2 "
    "--actor-hidden-dim 8 --actor-num-blocks 1 --critic-hidden-dim 8 --critic-num-blocks 1 --checkpoint-interval 32"
)
CARTPOLE = "--no-compile --max-episode-steps 10 --total-timesteps 96 --eval-episodes 2 --checkpoint-interval 32"
ON_POLICY = f"{CARTPOLE} --num-envs 2 --num-steps 8 --num-minibatches 2 --update-epochs 2"
DISCRETE = {
    "ppo": f"{ON_POLICY} --hidden-size 8",
    "ppo_lstm": f"{ON_POLICY} --hidden-size 8 --lstm-hidden-size 8",
    "ppo_atari_envpool": f"{ON_POLICY} --hidden-size 8 --channels 2 --screen-size 21",
    "pqn": f"{ON_POLICY} --hidden-sizes 8",
    "dqn": f"{CARTPOLE} --learning-starts 48 --train-frequency 8 --batch-size 8 --hidden-sizes 8",
}
FORMAT_2 = FORMAT_1 | DISCRETE  # those of c4e2297
FORMAT_2 |= {
    "ppo_locomotion": f"{ON_POLICY} --hidden-sizes 8",
    "td3_continuous_action": f"{DDPG} --no-compile",
    "sac_continuous_action": f"{DDPG} --no-compile",
    "flashsac_continuous_action": f"{FLASHSAC} --env-id Pendulum-v1 --env-backend gymnasium --num-workers 0",
    "flashsac_playground": f"{FLASHSAC} --env-id CartpoleBalance --num-envs 4 --num-eval-envs 2",
}
TINY = FORMAT_2 | {"ppo_playground_slm_lab": f"{PLAYGROUND} {playground.SLM_LAB} --no-compile"}
TINY["ppo_pixels"] = f"{ON_POLICY} --env-id discrete_envs:Lamp-v0 --hidden-size 8 --channels 2"
ROBOTS = helpers.ROOT / "tests/data/robots"
TINY["ppo_own_robot"] = f"{ON_POLICY} --hidden-sizes 8 --num-eval-envs 2 --robot {ROBOTS}/four.xml"


def quick_for(*quick, among=TINY):
    """These scripts as a test's parameter. One of each kind is `quick`, and its siblings are marked slow."""
    assert set(quick) <= set(among)
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in among]


def load(name):
    return importlib.import_module(f"cleanrl.{name}")


def launcher(name, copy=None):
    return helpers.Launcher(copy or load(name), TINY[name])


def argv(name, flags=""):
    return f"{TINY[name]} --no-cuda {flags}".split()
