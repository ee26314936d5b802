"""rlops's files when writing goes wrong, its limits, and labels as text."""

import errno
import os
import typing
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from run_makers import own_run
from tool_helpers import compare, python_unheard, table

from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops import __main__ as rlops
from cleanrl_utils.rlops import options, results_csv, tables


def test_a_closed_output_leaves_no_file_unwritten(runs):
    own_run(runs, "a", "E-v0", 1, [5])
    assert python_unheard("-m", "cleanrl_utils.rlops", "--filters", "a", "--write-results", "kept", cwd=".") == 0
    assert table("result_table.csv")[1] == ["E-v0", "5.00 ± 0.00 (n=1)"]
    assert Path("rlops_static/compare.html").exists() and Path("kept/a__E-v0.csv").exists()


@pytest.mark.parametrize(
    ("name", "flag"),
    [("out/a__E-v0.csv", "--write-results"), *((f"out/x.{x}", "--output-filename") for x in ("md", "png", "html"))],
)
@pytest.mark.usefixtures("undrawn")
def test_a_full_disk_leaves_the_earlier_file(runs, monkeypatch, name, flag):
    def fill_up(descriptor):
        if Path(name).name in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    own_run(runs, "a", "E-v0", 1, [5])
    results_csv.write(rlops.compare(*options.parse(["--filters", "a"])), Path("out"), None)
    Path(name).touch()
    earlier = Path(name).read_bytes()
    own_run(runs, "a", "E-v0", 2, [6])
    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(UserError, match=rf"{flag}: cannot write {name} \(No space"):
        rlops.main(["--filters", "a", "--output-filename", "out/x", "--write-results", "out"])
    assert Path(name).read_bytes() == earlier and not list(Path("out").glob(".*"))


def test_every_number_has_a_limit():
    counts = [name for name, kind in typing.get_type_hints(options.Options).items() if kind in (int, int | None)]
    assert len(counts) == 9
    for name in counts:
        for absurd in ("1e16", "1e999999", "0"):
            with pytest.raises(UserError, match="must be from 1 to "):
                options.parse(["--filters", "a", f"--{name}", absurd])
    with pytest.raises(SystemExit):
        options.parse(["--filters", "a", "--ncols", "nan"])
    sizes = ["--rc.nsubsamples", "1000", "--rc.sample-efficiency-num-bootstrap-reps"]
    assert options.parse(["--filters", "a", *sizes, "50000"])[0].sample_efficiency_num_bootstrap_reps == 50_000
    with pytest.raises(UserError, match="at most 50,000,000"):
        options.parse(["--filters", "a", *sizes, "500000"])
    with pytest.raises(UserError, match="threshold must be from 0"):
        options.parse(["--filters", "a", "--rc.normalized-score-threshold", "1e7"])


def test_markdown_shows_a_label_as_it_was_typed(tmp_path):
    label = r"$x_1$ ~~old~~ &amp; &copy; <b> *a* _b_ `c` [d](e) a|b \$"
    tables.Table("", [label], {label: ["1"]}, label).write(tmp_path / "x")
    text = (tmp_path / "x.md").read_text()
    inlines = [token for token in MarkdownIt("js-default").parse(text) if token.type == "inline"]
    assert [[child.content for child in token.children] for token in inlines].count([label]) == 3
    assert text.count("$") == text.count(r"\$")  # GitHub's maths, which this parser lacks


@pytest.mark.parametrize("flag", ["learning-rate", "learning_rate"])
@pytest.mark.usefixtures("undrawn")
def test_runs_are_grouped_by_a_flag_and_written_as_latex_and_plain_numbers(runs, flag):
    for stamp, (rate, seed, score) in enumerate([(0.02, 1, 7), (1e-4, 1, -1), (1e-4, 2, -3)]):
        own_run(runs, "a", "E-v0", seed, [score], stamp=stamp, learning_rate=rate)
    assert compare(f"--filters a?{flag}=2e-2&cl=b")[0] == {("b", "E-v0"): [7]}
    assert rlops.main(["--filters", "a", "--group-by", flag, "--output-filename", "x"]) == 0
    assert table("x_numbers.csv") == [
        ["experiment", "learning_rate", "env_id", "seeds", "mean", "std", "seconds"],
        ["learning_rate=1e-4", "0.0001", "E-v0", "2", "-2.0", "1.0", "90.0"],
        ["learning_rate=0.02", "0.02", "E-v0", "1", "7.0", "0.0", "60.0"],
    ]
    assert Path("x.tex").read_text().splitlines()[1:6] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r" & learning\_rate=1e-4 & learning\_rate=0.02 \\",
        r"\midrule",
        r"E-v0 & -2.00 $\pm$ 1.00 (n=2) & 7.00 $\pm$ 0.00 (n=1) \\",
    ]


def test_groups_name_their_experiment_and_a_missing_flag(runs):
    own_run(runs, "a", "E-v0", 1, [1], gamma=0.9)
    own_run(runs, "a", "E-v0", 2, [2])
    own_run(runs, "b", "E-v0", 1, [3])
    labels = [label for label, _ in compare("--filters a b --group-by gamma")[0]]
    assert labels == ["a, gamma=0.9", "a, no gamma", "b, no gamma"]
    with pytest.raises(UserError, match="no run has a flag gama; did you mean gamma"):
        compare("--filters a --group-by gama")


def test_a_name_stays_text_in_latex(tmp_path):
    tables.Table("T\n\\end", [r"\input{x}&5%"], {"[a]^~": ["1"]}).write(tmp_path / "t")
    lines = (tmp_path / "t.tex").read_text().splitlines()
    assert lines[0] == r"% T \end" and lines[3] == r" & \textbackslash{}input\{x\}\&5\% \\"
    assert lines[5] == r"{[}a]\textasciicircum{}\textasciitilde{} & 1 \\"


def test_a_label_keeps_its_plus_and_has_maths_on_request(runs):
    own_run(runs, "a", "A", 1, [1, 2])
    line = ["--filters", r"a?cl=PPO+RND $\nu_1$\nnew_one", "--output-filename", "x"]
    rlops.main([*line, "--math"])
    assert r"& PPO+RND $\nu_1$ new\_one \\" in Path("x.tex").read_text()
    assert r"| PPO+RND $\nu_1$ new_one |" in Path("x.md").read_text()
    assert "Oblique" in Path("x.svg").read_text()  # the font of a variable
    with pytest.raises(UserError, match="--math cannot draw"):
        rlops.main(["--filters", r"a?cl=$\nosuch$", "--math"])
