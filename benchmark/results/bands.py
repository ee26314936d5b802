"""Each script's regression band: where its score on one quick task should fall, from its runs in this folder."""

from typing import NamedTuple

import numpy as np

from cleanrl_utils.rlops.model import DEFAULT_METRIC, LoggedRun


class Band(NamedTuple):
    experiment: str  # the --exp-name of the recorded runs
    env_id: str
    flags: str
    score: str = "eval_return"  # a key of result.json
    early_steps: int = 0  # on a task with a ceiling, the score is instead the mean of a curve over so many steps
    curve: str = DEFAULT_METRIC


def _pendulum(script: str, flags: str) -> Band:
    return Band(f"{script}_band", "Pendulum-v1", f"--preset fast {flags} --eval-episodes 100")


def _playground(script: str, env_id: str, flags: str, early_steps: int) -> Band:
    """Training episodes are long, and end too seldom for a curve."""
    curve = "eval/episodic_return"
    return Band(f"{script}_band", env_id, f"--preset fast {flags}", early_steps=early_steps, curve=curve)


DISCRETE = "--preset fast --eval-episodes 100"
OFF_POLICY = "--total-timesteps 30000 --learning-starts 2000"
BRAX = "CartpoleBalance", "--total-timesteps 1e6 --eval-interval 5e4", 1_000_000
SAC = "CartpoleSwingup", "--total-timesteps 1e5 --eval-interval 1e4", 100_000
BANDS = {
    "ppo_continuous_action": _pendulum("ppo", "--total-timesteps 4e5"),
    "rpo_continuous_action": _pendulum("rpo", "--total-timesteps 4e5"),
    "ddpg_continuous_action": _pendulum("ddpg", OFF_POLICY),
    "ddpg_jax": _pendulum("ddpg_jax", OFF_POLICY),
    "td3_continuous_action": _pendulum("td3", OFF_POLICY),
    "sac_continuous_action": _pendulum("sac", OFF_POLICY),
    "flashsac_continuous_action": _pendulum("flashsac", "--total-timesteps 50000"),
    "fasttd3_continuous_action": _pendulum("fasttd3", "--total-timesteps 2000"),
    "fasttd3_multitask": Band(
        "multitask_band", "MTBench-meta-world-v2-mt10", "--preset fast --total-timesteps 2000 --eval-episodes 50"
    ),
    "fasttd3_playground": _playground("fasttd3_playground", "CartpoleBalance", "--eval-interval 1000", 256_000),
    "flashsac_playground": _playground("flashsac_playground", *SAC),
    "ppo_playground": _playground("ppo_playground", *BRAX),
    "ppo_playground_jax": _playground("ppo_playground_jax", *BRAX),
    "ppo_playground_slm_lab": _playground("ppo_playground_slm_lab", *BRAX),
    "sac_playground": _playground("sac_playground", *SAC),
    "ppo_locomotion": Band("ppo_locomotion", "Go1JoystickFlatTerrain", "--preset fast", "eval_tracking_share"),
    "ppo_own_robot": Band("ppo_own_robot", "unitree_go1/scene.xml", "--preset fast", "eval_tracking_share"),
    "ppo": Band("ppo_discrete_fast", "CartPole-v1", DISCRETE, early_steps=30_000),
    "ppo_lstm": Band("ppo_lstm_fast", "small_tasks:CartPoleNoVel-v1", DISCRETE, early_steps=60_000),
    "dqn": Band("dqn_fast", "CartPole-v1", DISCRETE, early_steps=60_000),
    "pqn": Band("pqn_fast", "CartPole-v1", DISCRETE, early_steps=60_000),
    "ppo_pixels": Band(
        "ppo_pixels_fast", "benchmark.speed.image_tasks:CameraAndSpeed-v0", DISCRETE, early_steps=30_000
    ),
    "ppo_atari_envpool": Band("ppo_atari_fast", "Pong-v5", "--preset fast"),
    "ppo_atari_envpool_xla_jax": Band(
        "ppo_atari_envpool_xla_jax",
        "Breakout-v5",
        "--total-timesteps 160000 --no-anneal-lr --eval-sampling",
        "train_return",
    ),
}


def score(run: LoggedRun, band: Band) -> float:
    if not band.early_steps:
        return float(run.result[band.score])
    curve = run.load(band.curve, "global_step")
    return float(np.interp(np.linspace(0, band.early_steps, 1000), curve.steps, curve.values).mean())


def limits(scores: np.ndarray) -> tuple[float, float]:
    """The recorded scores' range, widened each way by its own width, or by a share of their mean if that is more."""
    share = 0.2 if len(scores) > 1 else 0.4  # one seed says nothing of the spread
    margin = max(np.ptp(scores), share * abs(scores.mean()))
    return scores.min() - margin, scores.max() + margin
