"""Comparing local runs: the command line, the choice of runs, and the outputs."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, python, resume, train
from pytest import approx
from run_makers import foreign_run, own_run
from tool_helpers import compare, table

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops import __main__ as rlops
from cleanrl_utils.rlops import events, options

FEW_REPS = ["--rc.sample-efficiency-num-bootstrap-reps", "50", "--rc.interval-estimates-num-bootstrap-reps", "50"]


def test_the_grouped_form_writes_every_output(runs, capsys):
    for seed, last in ((1, 10), (2, 20), (3, 60)):
        own_run(runs, "a", "Hopper-v4", seed, [-999] * 50 + [last] * 100)
        own_run(runs, "b", "Hopper-v4", seed, [seed] * 150, tags=["pr-1"])
    line = "--filters '?metric=charts/episodic_return' 'a?cl=First' 'b?tag=pr-1' --output-filename out/x --rliable"
    assert rlops.main([*shlex.split(line), *FEW_REPS]) == 0
    assert table("out/x.csv") == [
        ["", "First", "b ({'tag': ['pr-1']})"],
        ["Hopper-v4", "30.00 ± 21.60 (n=3)", "2.00 ± 0.82 (n=3)"],  # sqrt(1400 / 3) and sqrt(2 / 3)
    ]
    assert table("out/x_runtimes.csv")[1][1] == "2.00 ± 0.82 (n=3)"  # 1, 2 and 3 minutes
    assert table("out/x_probability_of_improvement.csv")[1][1] == "0.000 [0.000, 0.000]"
    assert "30.00 ± 21.60" in Path("out/x.md").read_text() and "30.00 ± 21.60" in capsys.readouterr().out
    figures = ["", "-time", "_aggregate", "_performance_profile", "_sample_efficiency", "_sample_walltime_efficiency"]
    for name in figures:
        assert all(Path(f"out/x{name}.{kind}").stat().st_size > 3000 for kind in ("png", "pdf", "svg"))
    page = Path("out/x.html").read_text()
    for text in (page, Path("out/x.md").read_text()):
        assert "population standard deviation" in text and "last 38 points of charts/episodic_return" in text
    assert "population standard deviation" in Path("out/x.svg").read_text()
    assert page.count('src="data:') == page.count("src=") == 7 and "href" not in page


def test_the_flat_form_in_a_process_with_hostile_names(runs):
    name = "=cmd|<script>alert(1)<b>$x_1$"
    own_run(runs, name, "Hopper-v4", 1, [5])
    done = python("-m", "cleanrl_utils.rlops", "--filters", name, "--output-filename", "figs/compare.png")
    assert done.returncode == 0, done.stderr
    assert table("result_table.csv") == [["", f"'{name}"], ["Hopper-v4", "5.00 ± 0.00 (n=1)"]]
    page = Path("figs/compare.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and Path("figs/compare.pdf").exists()
    assert "One seed each" in Path("figs/compare.svg").read_text()
    assert len(re.findall(r"(?<!\\)\|", Path("result_table.md").read_text().splitlines()[0])) == 3


def test_published_commands_parse():
    flat = (
        "--wandb-project-name envpool-atari --wandb-entity openrlbenchmark --filters "
        "'ppo_atari_envpool_xla_jax?metric=charts/avg_episodic_return' 'baselines-ppo2-cnn?wpn=baselines&ceik=gym_id' "
        "--env-ids Pong-v5 --ncols 5 --ncols-legend 2 --output-filename compare.png --scan-history --report False"
    )
    _, (first, second) = options.parse(shlex.split(flat))
    assert (first.project, first.metric) == ("envpool-atari", "charts/avg_episodic_return")
    assert (second.entity, second.project, second.env_key) == ("openrlbenchmark", "baselines", "gym_id")
    grouped = (
        "--filters '?we=openrlbenchmark&wpn=cleanrl&ceik=env_id&cen=exp_name&metric=charts/episodic_return' "
        "'ddpg_continuous_action?tag=pr-371' --filters '?wpn=sb3&ceik=env&cen=algo' 'ddpg?cl=SB3\\nDDPG&a.value.b=1' "
        "--env-ids Hopper-v4 --env-ids Hopper-v3 --no-check-empty-runs --pc.ncols 3 --pc.time_unit h --rliable "
        "--rc.score_normalization_method atari --rc.interval_estimates_num_bootstrap_reps 50000"
    )
    parsed, (first, second) = options.parse(shlex.split(grouped))
    assert first.label == "openrlbenchmark/cleanrl/ddpg_continuous_action ({'tag': ['pr-371']})"
    assert (second.label, second.env_ids, second.config) == ("SB3\nDDPG", ["Hopper-v3"], {"a.b": ["1"]})
    assert (parsed.check_empty_runs, parsed.ncols, parsed.time_unit) == (False, 3, "h")
    assert parsed.interval_estimates_num_bootstrap_reps == 50000


def test_flags_repeat_and_take_every_spelling():
    line = "--runs-dir x y --filters a --runs_dir=z --pc.sharex --pc.no-sharex --rolling 1e3"
    parsed, _ = options.parse(line.split())
    assert parsed.roots == [Path("x"), Path("y"), Path("z")]
    assert not parsed.sharex
    assert parsed.rolling == 1000


def test_older_runs_are_seeds_of_the_same_experiment(runs):
    own_run(runs, "a", "E-v0", 1, [1], checkpoint_path="first", save_interval=5, batch_size=64, num_iterations=3)
    own_run(runs, "a", "E-v0", 2, [2], init_from="first", checkpoint_interval=5)
    for query in ("init_from=first", "checkpoint-path=first"):
        assert compare(f"--filters a?{query}&cl=a") == ({("a", "E-v0"): [1, 2]}, "")
    assert compare("--filters a --group-by save-interval")[0] == {("save_interval=5", "E-v0"): [1, 2]}


def test_a_batch_size_that_all_runs_record_is_a_setting(runs):
    own_run(runs, "a", "E-v0", 1, [1], batch_size=64)
    own_run(runs, "a", "E-v0", 2, [2], batch_size=32, stamp=2)
    assert compare("--filters a")[0] == {("a", "E-v0"): [2]}


def test_runs_are_selected_by_config_and_by_every_tag(runs):
    own_run(runs, "a", "E-v0", 1, [1], gamma=0.9, tags=["x", "y"], stagger=True)
    own_run(runs, "a", "E-v0", 2, [2], gamma=0.9, tags=["x"], stagger=True)
    own_run(runs, "a", "E-v0", 3, [3], gamma=0.99, tags=["y"], stagger=False)
    for query, expected in {
        "gamma=0.9": [1, 2],
        "tag=x&tag=y": [1],
        "seed=1&seed=2": [1, 2],
        "stagger=false": [3],
    }.items():
        assert compare(f"--filters 'a?{query}&cl=a'")[0] == {("a", "E-v0"): expected}


def test_a_filter_that_matches_nothing_lists_what_exists(runs):
    own_run(runs, "a", "E-v0", 1, [1], gamma=0.9, tags=["x"])
    with pytest.raises(UserError, match=r"(?s)no runs match.*a: E-v0 \(1\); tags x; gamma 0.9"):
        compare("--filters 'a?gamma=0.5'")
    with pytest.raises(UserError, match=r"(?s)a on F-v0.*a: E-v0"):  # not only the first env is checked
        compare("--filters a --env-ids E-v0 F-v0")
    assert "F-v0: no usable runs" in compare("--filters a --env-ids E-v0 F-v0 --check-empty-runs False")[1]
    with pytest.raises(UserError, match=r"has no nothing.*it logs charts/episodic_return"):
        compare("--filters 'a?metric=nothing' --env-ids E-v0")


def test_an_older_spelling_stands_in_and_is_named(runs):
    own_run(runs, "new", "Pong-v5", 1, [1])
    own_run(runs, "new", "PongNoFrameskip-v4", 1, [9])
    own_run(runs, "old", "PongNoFrameskip-v4", 1, [2])
    scores, notes = compare("--filters new old --env-ids Pong-v5")
    assert scores == {("new", "Pong-v5"): [1], ("old", "Pong-v5"): [2]}
    assert notes == "old on Pong-v5: no runs under this id, so those of PongNoFrameskip-v4 are used"


def test_doubtful_runs_are_named_and_left_out(runs):
    for seed in (1, 2):
        own_run(runs, "a", "E-v0", seed, [seed] * 20, stamp=5, gamma=0.9)
    left_out = {
        "duplicates seed 1": own_run(runs, "a", "E-v0", 1, [100] * 20, stamp=4, gamma=0.9),
        "is unfinished": own_run(runs, "a", "E-v0", 3, [100] * 9, finished=False, gamma=0.9),
        'has backend="gymnasium", gamma=0.5': own_run(runs, "a", "E-v0", 4, [100] * 20, gamma=0.5),
        'has backend="envpool"': own_run(runs, "a", "E-v0", 5, [100] * 20, backend="envpool", gamma=0.9),
        "is damaged (events": (flipped := own_run(runs, "a", "E-v0", 6, [100] * 20, gamma=0.9)),
        "is damaged (its log ends": (cut := own_run(runs, "a", "E-v0", 7, [100] * 20, gamma=0.9)),
        "is damaged, and": (broken := own_run(runs, "a", "E-v0", 8, [100] * 20, gamma=0.9)),
    }
    (log,) = events.event_files(flipped)
    log.write_bytes(log.read_bytes()[:-6] + b"\xff" + log.read_bytes()[-5:])
    (log,) = events.event_files(cut)
    log.write_bytes(log.read_bytes()[:-200])
    (broken / "config.json").write_text("{")
    scores, notes = compare("--filters a")
    assert scores == {("a", "E-v0"): [1, 2]}
    for reason, folder in left_out.items():
        assert f"{folder.name} {reason}" in notes
    scores, notes = compare("--filters a --include-unfinished --mix-settings")
    assert scores == {("a", "E-v0"): [1, 2, 100, 100, 100]} and notes.count("averaged with the rest") == 7


def test_short_and_missing_seeds_and_other_backends_are_named(runs):
    for seed in (1, 2, 3):
        own_run(runs, "a", "E-v0", seed, [1] * 100, steps=range(1, 101 if seed < 3 else 201, 1 if seed < 3 else 2))
    own_run(runs, "b", "E-v0", 2, [1, np.nan, 3], backend="envpool")
    scores, notes = compare("--filters a b --metric-last-n-average-window 3")
    assert scores["b", "E-v0"] == [2] and "1 missing or infinite" in notes
    assert "__a__1__1 is short" in notes and "b on E-v0: seeds missing beside other cells: 1, 3" in notes
    assert "a (gymnasium), b (envpool)" in notes


def test_the_whole_history_is_read(runs):
    own_run(runs, "a", "E-v0", 1, range(20_000))  # TensorBoard's reader would keep a sample of 10,000
    assert compare("--filters a")[0] == {("a", "E-v0"): [19_949.5]}


def test_a_real_run_that_was_extended(runs):
    folder = resume(rpo, train(rpo, runs, "--env-id toy_envs:Counter-v0"), "--total-timesteps 192")
    scores, notes = compare("--filters rpo_continuous_action")
    assert list(scores.values()) == [[6]] and f"{folder.name} was resumed at step 96" in notes


def test_folders_of_cleanrl_and_stable_baselines3(runs):
    settings = {"exp_name": "ppo", "env_id": "Hopper-v4", "total_timesteps": 100, "gamma": 0.99}
    for seed, points in ((1, 10), (2, 10), (3, 4)):
        foreign_run(runs / f"x{seed}", "charts/episodic_return", [seed] * points, seed=seed, **settings)
    for number in (1, 2):
        foreign_run(runs / "Hopper-v4" / f"PPO_{number}", "rollout/ep_rew_mean", [10 * number] * 10)
    scores, notes = compare("--filters 'ppo?gamma=0.99&cl=a' 'ppo?cen=algo&ceik=env&metric=rollout/ep_rew_mean&cl=b'")
    assert scores == {("a", "Hopper-v4"): [1, 2], ("b", "Hopper-v4"): [10, 20]}
    assert "x3 is unfinished" in notes


def test_a_restarted_foreign_run_counts_each_step_once(runs):
    foreign_run(runs / "x", "tag", [1, 1, 1, 1])
    foreign_run(runs / "x", "tag", [2, 2, 2], first_step=30)
    series, last_step = events.read_series(runs / "x", "tag")
    assert (series.values.tolist(), last_step) == ([1, 1, 2, 2, 2], 50) and "2 event files" in series.notes[0]


@pytest.mark.usefixtures("undrawn")
def test_result_files_give_the_same_scores_also_after_a_spreadsheet(runs):
    rng = np.random.default_rng(0)
    for seed in (1, 2):
        own_run(runs, "a", "dm_control/x-y-v0", seed, rng.normal(size=3000), tags=["t"], gamma=0.9)
    rlops.main(["--filters", "a", "--write-results", "results"])
    (path,) = Path("results").iterdir()
    expected = approx(compare("--filters a")[0]["a", "dm_control/x-y-v0"], abs=1e-7)
    line = "--filters 'a?gamma=0.9&tag=t&cl=a' --runs-dir results"
    assert compare(line)[0]["a", "dm_control/x-y-v0"] == expected and len(table(path)) == 401
    assert "rows that are means of several" in compare(f"{line} --metric-last-n-average-window 200")[1]
    rows = [[*row[:2], *(cell.replace(".", ",") for cell in row[2:6]), row[6]] for row in table(path)]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["My results"], [], *rows])
    assert compare(line)[0]["a", "dm_control/x-y-v0"] == expected


@pytest.mark.slow
def test_the_committed_results_are_readable():
    scores, notes = compare(
        f"--filters rpo_continuous_action --runs-dir {shlex.quote(str(ROOT / 'benchmark/results'))}"
    )
    assert len(scores["rpo_continuous_action", "dm_control/walker-run-v0"]) == 3 and "damaged" not in notes


@pytest.mark.usefixtures("undrawn")
def test_sample_efficiency_starts_at_the_first_logged_point(runs, monkeypatch):
    from cleanrl_utils.rlops import aggregate

    for seed in (1, 2, 3):
        own_run(runs, "a", "E-v0", seed, [seed, 9], steps=[80, 100])
    seen, estimate = [], aggregate.estimate
    monkeypatch.setattr(aggregate, "estimate", lambda *args: seen.append(estimate(*args)) or seen[-1])
    assert rlops.main(["--filters", "a", "--rliable", *FEW_REPS]) == 0
    assert seen[0].steps["a"].round().tolist() == [80, 85, 90, 95, 100]


@pytest.mark.usefixtures("undrawn")
def test_the_regression_check(runs):
    for seed in (1, 2, 3):
        for name, score in (("base", 100 + seed), ("same", 99.5 + seed), ("worse", 80 + seed)):
            own_run(runs, name, "E-v0", seed, [score])
    own_run(runs, "lone", "E-v0", 1, [0])
    assert rlops.main(["--filters", "base", "same", "--check-regression"]) == 0
    assert rlops.main(["--filters", "base", "worse", "--check-regression"]) == 3
    with pytest.raises(UserError, match="two seeds or more of lone"):
        rlops.main(["--filters", "base", "lone", "--check-regression"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--filters a --runs-dir nowhere", "--runs-dir nowhere does not exist"),
        ("--filters '?we=x'", "followed by no experiment"),
        ("--filters 'a?gamma'", "key=value"),
        ("--rliable", "give --filters"),
        ("--filters a --env-ids", "--env-ids needs a value"),
        ("--filters a --report", "W&B"),
        ("--filters a --env-ids x --env-ids y", "once for each --filters"),
        ("--filters a --rliable --rc.score-normalization-method atari", "no human score"),
        (f"--filters a --output-filename {__file__}/x", "cannot write.*--output-filename"),
    ],
)
def test_bad_input(runs, line, message):
    own_run(runs, "a", "E-v0", 1, [1])
    with pytest.raises(UserError, match=message):
        rlops.main(shlex.split(line))
