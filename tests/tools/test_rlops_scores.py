"""What a score averages, and logs and result files that have lost or gained something."""

import gzip
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
from helpers import ROOT, read_json
from pytest import approx
from run_makers import foreign_run, own_run
from tool_helpers import compare, table

from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops import __main__ as rlops
from cleanrl_utils.rlops import events, local, options, results_csv, tables
from cleanrl_utils.storage import event_records, run_folder, spreadsheet

EVALUATION, TRAINING = "eval/episodic_return", "charts/episodic_return"
RESULTS = ROOT / "benchmark/results"


@pytest.mark.parametrize(
    ("metric", "points", "window", "score", "caption"),
    [
        (EVALUATION, 10, None, 10, "its final eval/episodic_return"),
        ("eval_avg_return", 500, None, 500, "its final eval_avg_return"),
        (EVALUATION, 10, 100, 5.5, "the mean of its last 10 points of eval/episodic_return."),
        (TRAINING, 3, None, 3, "its last point of"),
        (TRAINING, 20, None, 18, "last 5 points of charts/episodic_return, all in its last quarter"),
        (TRAINING, 1000, None, 950.5, "last 100 points"),
    ],
)
def test_a_score_comes_from_the_end_and_the_table_says_how(runs, metric, points, window, score, caption):
    own_run(runs, "a", "E-v0", 1, range(1, points + 1), metric=metric)
    flags = ["--metric-last-n-average-window", str(window)] if window else []
    parsed, experiments = options.parse(["--filters", f"a?metric={metric}", *flags])
    shown = tables.score_table(rlops.compare(parsed, experiments), parsed.window)
    assert shown.rows["E-v0"] == [f"{score:.2f} ± 0.00 (n=1)"] and caption in shown.caption


def test_the_episodes_of_cleanrls_final_evaluation_are_all_averaged(runs):
    foreign_run(runs / "x", EVALUATION, range(10), 0, stride=1, exp_name="a", env_id="E-v0", total_timesteps=1000)
    assert compare(f"--filters 'a?metric={EVALUATION}&cl=a'") == ({("a", "E-v0"): [4.5]}, "")


def test_every_committed_curve_gives_its_runs_result():
    """result.json has the last 100 episodes. rlops takes fewer only if they reach back before the last quarter."""
    checked = 0
    for path in RESULTS.glob("*__*.csv"):
        for (_, metric), (run, series) in results_csv.read_entries(path).items():
            assert not series.notes
            series.evaluations = metric == EVALUATION
            if series.evaluations:
                assert series.score() == approx(run.result["eval_return"]), path.name
            elif metric == TRAINING:
                assert series.score(100) == approx(run.result["train_return"]), path.name
                short = series.steps[-100:][0] <= 0.75 * series.steps[-1]
                assert short or series.score() == approx(run.result["train_return"]), path.name
            checked += metric in (TRAINING, EVALUATION)
    assert checked > 80


@pytest.mark.parametrize("backup", ["{}.bak", "{} - Copy", "Copy of {}", "{}.gz", "events.out.tfevents.9999999999"])
def test_a_backup_of_a_log_hides_nothing(runs, backup):
    (log,) = events.event_files(own_run(runs, "a", "E-v0", 1, range(1000)))
    older = log.read_bytes()[:20_000]
    copy = log.with_name(backup.format(log.name))
    copy.write_bytes(gzip.compress(older) if copy.suffix == ".gz" else older)
    scores, notes = compare("--filters a")
    assert scores == {("a", "E-v0"): [949.5]} and f"ignored ({copy.name})" in notes


def test_a_log_without_its_first_part_is_named(runs):
    own_run(runs, "a", "E-v0", 1, [1] * 50, steps=range(510, 1010, 10))
    resumed = own_run(runs, "a", "E-v0", 2, [1, 1], steps=[500, 1000]) / "config.json"
    resumed.write_text(json.dumps(read_json(resumed) | {"resumed_at": [400]}))
    (log,) = events.event_files(own_run(runs, "a", "E-v0", 3, [1] * 100))
    log.write_bytes(log.read_bytes()[sum(16 + len(record) for record in list(event_records.records(log))[:4]) :])
    own_run(runs, "a", "E-v0", 4, [1, 1], steps=[500, 1000])
    notes = compare("--filters a")[1]
    for seed, step in ((1, 510), (2, 500), (3, 30)):
        assert f"__{seed}__1 has nothing logged before step {step}" in notes
    assert "__4__1" not in notes


def test_a_config_with_any_key_missing_is_read_or_named(runs):
    path = own_run(runs, "a", "E-v0", 1, [1]) / "config.json"
    whole = read_json(path) | {"format_version": run_folder.FORMAT_VERSION}
    configs = {key: {k: v for k, v in whole.items() if k != key} for key in whole}
    configs |= {key: whole | {"args": {k: v for k, v in whole["args"].items() if k != key}} for key in whole["args"]}
    configs |= {"null tags": whole | {"tags": None}, "whole": whole}
    read = set()
    for key, config in configs.items():
        path.write_text(json.dumps(config))
        notes = []
        if local.find_runs([runs], notes):
            read.add(key)
        else:
            assert "config.json" in notes[0]
    assert {"whole", "tags", "backend", "seed"} <= read
    assert not {"args", "exp_name", "env_id", "null tags"} & read


@pytest.fixture
def result_file(runs):
    for seed in (1, 2):
        own_run(runs, "a", "E-v0", seed, range(400))
    results_csv.write(rlops.compare(*options.parse(["--filters", "a"])), Path("results"), None)
    return Path("results/a__E-v0.csv")


def edit_lines(path, start, stop, times):
    lines = path.read_text().splitlines(keepends=True)
    lines[start:stop] *= times
    path.write_text("".join(lines))


@pytest.mark.parametrize(("start", "stop", "times", "cause"), [(-9, None, 0, "missing"), (250, 251, 2, "doubled")])
def test_a_run_with_rows_missing_or_doubled_is_left_out_and_stays_so(result_file, start, stop, times, cause):
    edit_lines(result_file, start, stop, times)
    scores, notes = compare("--filters a --runs-dir results")
    assert scores == {("a", "E-v0"): [349.5]} and f"__2__1 has rows {cause}" in notes
    with pytest.raises(UserError, match="restore or remove its rows"):
        results_csv.write(rlops.compare(*options.parse(["--filters", "a?seed=1"])), result_file.parent, None)


@pytest.mark.parametrize(
    ("name", "start", "stop", "times", "sign"),
    [
        ("ddpg_jax__HalfCheetah-v4", 20, 21, 0, "it has 199 rows"),
        ("ddpg_jax__HalfCheetah-v4", -5, None, 2, "it has 205 rows"),
        ("fasttd3_playground__CheetahRun", 2, 3, 2, "some rows are the same"),
        ("fasttd3_playground__CheetahRun", 5, 6, 0, "its eval_return is 835.67"),
    ],
)
def test_edits_to_a_file_without_a_count_of_rows_are_named(tmp_path, name, start, stop, times, sign):
    path = Path(shutil.copy(RESULTS / f"{name}.csv", tmp_path))
    edit_lines(path, start, stop, times)
    _, series = next(iter(results_csv.read_entries(path).values()))
    assert sign in series.notes[0]


@pytest.mark.parametrize(("old", "new"), [("value,points", "return,n"), (",".join(results_csv.COLUMNS), "")])
def test_a_renamed_or_lost_header_is_named(result_file, old, new):
    result_file.write_text(result_file.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=r"a__E-v0.csv has no column named .*value"):
        compare("--filters a --runs-dir results")


def test_a_deleted_column_is_named(result_file):
    spreadsheet.write_rows(result_file, [row[:-1] for row in table(result_file)])
    with pytest.raises(UserError, match="no column named about;"):
        compare("--filters a --runs-dir results")


def test_an_unrelated_csv_is_not_loaded(runs):
    own_run(runs, "a", "E-v0", 1, [1])
    (runs / "other.csv").write_text("run,metric,step,value\n" + "a name,a metric,1000,0.5\n" * 600_000)
    notes = []
    tracemalloc.start()
    found = local.find_runs([runs], notes)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(found) == 1 and not notes and peak < 3e6
