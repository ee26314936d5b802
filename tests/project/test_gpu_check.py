"""The queue of GPU measurements, without a GPU. Where an item's work does not matter, a DOUBLE does it."""

import ast
import json
import subprocess
import sys
import time

import pytest
from helpers import ROOT, only_run, python, read_json, user_env
from scripts import TINY

from benchmark.gpu import results as records
from benchmark.gpu import schedule
from benchmark.gpu.__main__ import chosen
from benchmark.gpu.items import CHECKS, ITEMS, Item
from benchmark.gpu.worker import Job
from cleanrl_utils.errors import UserError
from docs.drawing.gpu_tables import tables

DOUBLE = """
import json, pathlib, sys, time
kind, folder = sys.argv[1], pathlib.Path(sys.argv[2])
print("the log of", kind, flush=True)
began = time.time()
if kind == "crashes":
    sys.exit(3)
time.sleep({"hangs": 600}.get(kind, 0))
ticks = []
for _ in range(40 * (kind == "compiles")):
    time.sleep(0.05)
    ticks.append(time.time())
(folder / "ready").touch()
sys.stdin.readline()
turn = time.time()
time.sleep(0.8)
status = "unfinished" if kind == "stops" else "ok"
outcome = {"status": status, "figure": "a | b", "numbers": [began, turn, time.time()], "ticks": ticks}
(folder / "part").write_text(json.dumps(outcome))
(folder / "part").rename(folder / "outcome.json")
"""


@pytest.fixture
def run(tmp_path):
    """Runs items, each given as (name, what its double does), and returns their statuses and the results."""

    def run(*pairs, seconds=60, modules=()):
        limits = {"hangs": 1}
        items = [Item(name, "ddpg_jax", kind, modules, seconds=limits.get(kind, 60)) for name, kind in pairs]
        host = schedule.Host("A card", False, tmp_path, tmp_path / "benchmark/results/gpu.jsonl")

        def command(item, folder, cuda):
            return [sys.executable, "-c", DOUBLE, item.measure, str(folder)]

        return schedule.run(items, host, 2, time.monotonic() + seconds, command), records.read(host.output)

    return run


def test_every_script_has_a_check():
    assert set(CHECKS) == set(TINY)


@pytest.mark.parametrize("cuda", [True, False])
def test_every_items_flags_are_valid(cuda, tmp_path):
    for item in ITEMS.values():
        job = Job(item, tmp_path, cuda)
        job.script.parse_args([*job.flags, *(f"--total-timesteps={x}" for x in job.lengths)]).check()


@pytest.mark.parametrize(
    "only, names",
    [
        ("speed_fasttd3", "speed_fasttd3"),
        ("learn_fasttd3", "learn_fasttd3_cheetah learn_fasttd3_g1 learn_fasttd3_go1"),
        ("check_ppo_playground check_bridge", "check_bridge check_ppo_playground"),
    ],
)
def test_only_picks_by_name_or_by_its_start(only, names):
    assert [item.name for item in chosen(only.split())] == names.split()


def test_items_start_side_by_side_and_are_timed_in_turn(run):
    _, results = run(("first", "learn"), ("second", "learn"))
    (_, _, first_ended), (second_began, second_turn, _) = (result["numbers"] for result in results)
    assert second_began < first_ended < second_turn
    assert {"card", "versions", "commit", "script_version", "processor"} <= results[0].keys()


@pytest.mark.parametrize("kind, pauses", [("works", True), ("learn", False)])
def test_compilers_are_paused_while_a_rate_is_timed(run, kind, pauses):
    _, (first, second) = run(("first", kind), ("second", "compiles"))
    _, turn, ended = first["numbers"]
    assert any(turn + 0.4 < tick < ended for tick in second["ticks"]) != pauses


def test_a_crash_or_a_hang_costs_that_item_alone_and_keeps_its_log(run, tmp_path):
    statuses, results = run(("a", "crashes"), ("b", "hangs"), ("c", "works"))
    assert statuses == {"a": "failed", "b": "failed", "c": "ok"}
    figures = {result["item"]: result["figure"] for result in results}
    assert (figures["a"], figures["b"]) == ("exit code 3", "no result within 1 s")
    assert next(tmp_path.glob("*/b-*/log.txt")).read_text() == "the log of hangs\n"


def test_what_cannot_run_is_not_recorded(run):
    assert run(("a", "works"), modules=("not_installed",)) == ({"a": "skipped"}, [])
    assert run(("a", "works"), seconds=0.2) == ({"a": "unfinished"}, [])
    assert run(("check_ddpg_jax", "crashes"), ("a", "works"))[0] == {"check_ddpg_jax": "failed", "a": "skipped"}


def test_how_far_training_came_is_recorded_and_it_runs_again(run, tmp_path):
    _, (result,) = run(("learn_a", "stops"))
    assert result["status"] == "unfinished" and not records.stands(result, "A card")


def test_a_result_stands_for_one_card_and_one_version_and_the_docs_say_so(run, tmp_path, monkeypatch):
    (nothing,) = tables(tmp_path)["gpu_items"][1:]
    assert nothing[1:] == ["None", "Not run on today's code"]
    _, (result,) = run(("check_ddpg_jax", "works"))
    assert records.stands(result, "A card") and not records.stands(result, "Another")
    assert not records.stands(result | {"status": "failed"}, "A card")
    assert tables(tmp_path)["gpu_items"][1] == ["`check_ddpg_jax`", "A card", r"Ok: a \| b"]
    monkeypatch.setattr(records, "version", lambda script: "edited")
    assert not records.stands(result, "A card")
    assert tables(tmp_path)["gpu_items"][1:] == [nothing]


def test_a_damaged_result_is_named(tmp_path):
    (path := tmp_path / "gpu.jsonl").write_text('{"item": "che')
    with pytest.raises(UserError, match="line 1 of"):
        records.read(path)


def rehearse(work, flags):
    command = [ROOT / "benchmark/gpu_check.sh", "--no-cuda", "--work", work, *flags.split()]
    done = subprocess.run(command, env=user_env(PYTHON=sys.executable), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, [json.loads(line) for line in (work / "rehearsal.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_rehearsal_records_a_real_check_once(tmp_path):
    _, (result,) = rehearse(tmp_path, "--only check_ddpg_jax")
    assert result["status"] == "ok"
    output, results = rehearse(tmp_path, "--only check_ddpg_jax")
    assert "1 of 1 items have a result" in output and results == [result]


@pytest.mark.slow
def test_the_whole_rehearsal_passes(tmp_path):
    _, results = rehearse(tmp_path, "--minutes 90")
    assert {result["item"] for result in results} == set(ITEMS)


LEARN = """
import pathlib, sys
from benchmark.gpu import items, measures, worker
flags = "--env-id Pendulum-v1 --no-compile --hidden-size 8 --learning-starts 0 --eval-episodes 1 --eval-interval 100"
item = items.Item("a", "ddpg_continuous_action", "learn", (), flags, lengths=(2,), goal=float(sys.argv[2]))
job = worker.Job(item, pathlib.Path(sys.argv[1]), False)
job.take_turn = lambda: measures.SECONDS_TO_SAVE + 2
print(measures.learn(job))
"""


@pytest.mark.slow
def test_training_stops_in_time_and_goes_on_to_its_goal_in_the_next_call(tmp_path):
    def call(goal):
        done = python("-c", LEARN, tmp_path, goal, PYTHONPATH=str(ROOT))
        return ast.literal_eval(done.stdout.splitlines()[-1])

    stopped = call(goal=1)
    reached = call(goal=-1e9)
    (stopped_at,) = read_json(only_run(tmp_path / "runs") / "config.json")["resumed_at"]
    assert stopped["status"] == "unfinished" and stopped.get("numbers", {}).get("steps", 0) == stopped_at // 100 * 100
    assert reached["status"] == "ok" and reached["numbers"]["steps"] == stopped_at // 100 * 100 + 100
