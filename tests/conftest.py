import os

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core, and idle threads would spin on the other's
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from copies import copy_of, no_physics, tracing_only  # noqa: F401  (fixtures)

from cleanrl import ppo_continuous_action, rpo_continuous_action

os.environ["MUJOCO_GL"] = "disable"  # tests that render do so in a process of their own
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
for name in ("CLEANRL_RUN_KEY", "WANDB_TAGS"):
    os.environ.pop(name, None)


@pytest.fixture(params=[ppo_continuous_action, rpo_continuous_action], ids=["ppo", "rpo"])
def script(request):
    return request.param
