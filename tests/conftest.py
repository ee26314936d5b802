import os

import pytest

from cleanrl import ppo_continuous_action, rpo_continuous_action

os.environ["MUJOCO_GL"] = "disable"  # tests that render do so in a process of their own
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
for name in ("CLEANRL_RUN_KEY", "WANDB_TAGS"):
    os.environ.pop(name, None)


@pytest.fixture(params=[ppo_continuous_action, rpo_continuous_action], ids=["ppo", "rpo"])
def script(request):
    return request.param
