"""The W&B source. The service cannot be reached in tests, so `wandb.Api` is a DOUBLE, after wandb's own source."""

import shlex
from types import SimpleNamespace

import pytest
import wandb
import wandb_workspaces.reports.v2 as reports
from wandb.apis import public

from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops import __main__ as rlops
from cleanrl_utils.rlops import options, remote
from cleanrl_utils.training.logger import Logger


class RunDouble:
    def __init__(self, seed, env_id="Pong-v5", state="finished", user="ada"):
        self.id, self.name, self.state, self.tags, self.scans = f"id{seed}", f"run{seed}", state, ["v1"], 0
        self.config = {"exp_name": "ppo", "env_id": env_id, "seed": seed, "net": {"width": 64}}
        self.user, self.created_at = SimpleNamespace(username=user), "2025-01-01T00:00:00Z"
        self.summary_metrics = {"_runtime": 600}

    def scan_history(self, keys=None, page_size=1000):
        self.scans += 1
        for step in range(1, 2001):
            score = "NaN" if step == 7 else step * self.config["seed"]
            row = {"global_step": step, "_runtime": step / 10, "charts/episodic_return": score}
            if set(keys) <= row.keys():  # only rows with every key come back
                yield {key: row[key] for key in keys}


class ApiDouble:
    def __init__(self, runs):
        self.all, self.failure = runs, None

    def runs(self, path, filters, lazy):
        """Lazy, like wandb's paginator: an error arrives while iterating."""
        if path != "team/project":
            raise ValueError(f"Could not find project {path}")
        name, env = filters["$and"]
        for run in self.all:
            if (
                run.config["exp_name"] == name["config.exp_name"]
                and run.config["env_id"] in env["config.env_id"]["$in"]
            ):
                yield run
            if self.failure:
                raise self.failure


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    double = ApiDouble([RunDouble(1), RunDouble(2, user="bo"), RunDouble(3, state="crashed")])
    monkeypatch.setattr(wandb, "Api", lambda: double)
    return double


def compare(query="", more=""):
    line = f"--filters '?we=team&wpn=project' 'ppo?cl=ppo&{query}' --env-ids Pong-v5 {more}"
    return rlops.compare(*options.parse(shlex.split(line)))


def scores(*words):
    return compare(*words).scores("ppo", "Pong-v5", 100).tolist()


def test_the_double_has_wandbs_own_arguments():
    import inspect

    assert {"path", "filters", "lazy"} <= inspect.signature(public.Api.runs).parameters.keys()
    assert list(inspect.signature(public.Run.scan_history).parameters)[:3] == ["self", "keys", "page_size"]


def test_full_histories_are_read_once_and_filtered_the_same_offline(api):
    assert scores() == scores() == [1950.5, 3901] and api.all[0].scans == 1
    assert "run3 is unfinished" in compare().notes[0]
    api.failure = AssertionError("--offline must not ask the service")
    assert scores("user=bo&net.value.width=64&tag=v1", "--offline") == [3901]
    with pytest.raises(UserError, match="no usable runs"):
        scores("user=bo&seed=1", "--offline")
    with pytest.raises(UserError, match="run once without --offline"):
        scores("metric=other", "--offline")


def test_a_resumed_run_is_read_without_the_attempt_that_was_killed(api):
    steps = [10, 20, 30, 40, 50, 30, 40, 40, 35, 40, 50]  # killed twice; two episodes may end at one step
    scores = [1, 2, -9, -9, -9, 3, -9, -9, 4, 5, 6]
    rows = [
        {"global_step": step, "_runtime": index, "charts/episodic_return": score}
        for index, (step, score) in enumerate(zip(steps, scores, strict=True), 1)
    ]
    api.all[0].scan_history = lambda keys, page_size: rows
    comparison = compare("seed=1")
    (series,) = comparison.cells["ppo", "Pong-v5"].series
    assert series.values.tolist() == series.seconds.tolist() == [1, 2, 3, 4, 5, 6]
    assert series.runtime == 595 and "5 points that it abandoned" in comparison.notes[0]


def test_a_run_of_ours_has_the_score_and_the_time_that_it_has_on_disk(api, tmp_path, monkeypatch):
    """300 episodes in rows of 150, 120 and 30, after 7 s of compiling."""
    rows = []
    logger = Logger(tmp_path, {"args": {"track": False}}, 300, None)
    logger.wandb = SimpleNamespace(log=lambda row: rows.append(row | {"_runtime": 10 * len(rows) + 10}))
    monkeypatch.setattr(logger, "compile_seconds", lambda: 7)
    for step in range(1, 301):
        logger.episode(step, step, 1)
        if step in (150, 270, 300):
            logger.scalars(step, {})
    logger.file.close()
    api.all[0].scan_history = lambda keys, page_size: rows
    api.all[0].summary_metrics = rows[-1]
    (series,) = compare("seed=1").cells["ppo", "Pong-v5"].series
    assert series.score(100) == 250.5
    assert series.score() == 263  # the last quarter
    assert series.score(300) == pytest.approx(150.5)
    assert (series.seconds[0], series.runtime) == (3, 23)


def test_only_the_newest_code_is_shown(api):
    api.all[0].config["cleanrl_code"] = {"script": "old"}
    api.all[1].config["cleanrl_code"] = {"script": "new"}
    api.all[1].created_at = "2025-01-02T00:00:00Z"
    assert scores() == [3901]


def test_an_older_spelling_is_asked_for_too(api):
    api.all = [RunDouble(1, "PongNoFrameskip-v4")]
    assert "those of PongNoFrameskip-v4 are used" in compare().notes[0]


def test_errors_are_short(api):
    with pytest.raises(UserError, match="Could not find project team/other"):
        compare("wpn=other")
    api.failure = wandb.errors.CommError("the connection dropped")
    with pytest.raises(UserError, match=r"connection dropped.*--offline"):
        compare()


def test_the_report_holds_the_compared_runs(api, monkeypatch):
    """The report is built by the real wandb-workspaces; only its upload is replaced."""
    saved = []
    monkeypatch.setattr(reports.Report, "save", lambda report: saved.append(report))
    monkeypatch.setattr(reports.Report, "url", "the-url")
    assert remote.save_report(compare()) == "the-url"
    (grid,) = saved[0].blocks
    assert saved[0].title == "Regression Report: ppo" and "['id1', 'id2']" in str(grid.runsets[0].filters)
    assert [panel.x for panel in grid.panels] == ["global_step", "_runtime"]
