"""Presets are matched on whole ids."""

import pytest
from scripts import TINY, load

from cleanrl_utils import cli

STOCK = "HalfCheetah-v4 Ant-v5 Taxi-v3 Pong-v5 dm_control/humanoid-walk-v0 h1hand-walk-v0 Isaac-Lift-Cube-Franka-v0"
USERS = [f"my_envs:{name}" for name in ("HalfCheetahGoal-v0", "Walker-v0", "WalkerRun", "Go1Getup", *STOCK.split())]
USERS += ["HalfCheetahGoal-v0", "TaxiRank-v0", "Ant-v5-mine", "my-humanoid-v0"]


def values(script, env_id, preset):
    merged = {}
    for row in script.presets(script.Args(env_id=env_id, preset=preset)).values():
        merged |= row
    return merged


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("env_id", USERS)
def test_a_users_id_gets_only_the_row_for_all(name, env_id):
    script = load(name)
    unknown = "module:Name" if ":" in env_id else ""  # Playground's scripts have a row for any task of a user's own
    assert values(script, env_id, None) == values(script, unknown, None)
    assert values(script, "", None) == {}
    assert cli.matching(script.FAST, env_id) == script.FAST["*"]
    assert values(script, env_id, "fast") == values(script, unknown, "fast")


@pytest.mark.parametrize("name", TINY)
def test_every_row_names_flags(name):
    script = load(name)
    for table in ("FAST", "FAST_PLAIN", "TASKS", "SPECS", "PRESETS"):
        for row in getattr(script, table, {}).values():
            assert row.keys() <= vars(script.Args()).keys()
