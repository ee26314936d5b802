"""Runs of edited code are never taken for those of the new, in the launcher, the tuner or rlops."""

import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, python, read_json
from run_makers import own_run
from tool_helpers import compare

from cleanrl_utils.benchmark import __main__ as benchmark
from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops import __main__ as rlops
from cleanrl_utils.storage import code_version, imports
from cleanrl_utils.tuner import Tuner

pytestmark = pytest.mark.usefixtures("runs")
FILES = {
    "idea.py": '"""An idea."""\nimport numpy\nfrom parts import net\n\ndef loss(x):\n    return x * 2\n',
    "parts/__init__.py": "",
    "parts/net.py": "from . import layer\n",
    "parts/layer.py": "WIDTH = 64\n",
    "lab.py": 'import gymnasium\ngymnasium.register("Maze-v0", "maze:Maze")\n',
    "maze.py": "REWARD = 1\n",
    "unused.py": "X = 1\n",
}


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "changed"),
    [
        ("idea.py", "x * 2", "x * 3", ["script"]),
        ("idea.py", "x * 2", "x * 2.0", ["script"]),
        ("idea.py", "return x * 2", '"""Twice."""\n\n    return (\n        x*2  # why\n    )', []),
        ("idea.py", "An idea", "The idea", []),
        ("parts/layer.py", "64", "32", ["imports"]),
        ("maze.py", "1", "2", ["env"]),
        ("maze.py", "1", "1  # a comment", []),
        ("unused.py", "1", "2", []),
    ],
)
def test_what_counts_as_an_edit(name, old, new, changed):
    Path("parts").mkdir()
    for path, text in FILES.items():
        Path(path).write_text(text)
    before = code_version.of(Path("idea.py"), "lab:Maze-v0")
    edit(name, old, new)
    after = code_version.of(Path("idea.py"), "lab:Maze-v0")
    assert [part for part in before if before[part] != after[part]] == changed


def test_so_does_a_playground_task_in_either_spelling():
    Path("idea.py").touch()
    Path("tasks.py").write_text("REWARD = 1\n")
    versions = [code_version.of(Path("idea.py"), name)["env"] for name in ("tasks:Walk", "playground/tasks:Walk")]
    assert versions[0] == versions[1] != ""


def test_a_package_that_pip_put_on_the_path_is_not_the_users(monkeypatch):
    Path("extra/lib-1.dist-info").mkdir(parents=True)
    Path("extra/lib-1.dist-info/RECORD").write_text("lib.py,sha256=x,0\n")
    Path("extra/lib.py").touch()
    Path("extra/own.py").touch()
    Path("idea.py").write_text("import lib, own\n")
    monkeypatch.syspath_prepend(Path("extra").resolve())
    assert {path.name for path in imports.users_files([Path("idea.py")])} == {"idea.py", "own.py"}


@pytest.fixture
def mine(monkeypatch):
    """A copy of hill.py, a DOUBLE of a script, whose peak is in a module of the user's. Seed 1 scores PEAK - 8."""
    shutil.copy(ROOT / "tests/support/hill.py", "mine.py")
    edit("mine.py", "height = (100 -", "from peak import PEAK\n    height = (PEAK -")
    Path("peak.py").write_text("PEAK = 100\n")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python misses an edit of the same size within a second


def launch(program="mine.py"):
    command = f"{shlex.quote(sys.executable)} {program}"
    flags = ["--env-ids", "Hill-1", "--num-seeds", "1", "--workers", "1", "--no-auto-tag"]
    assert benchmark.main(["--command", command, *flags]) == 0
    return len(list(Path("runs").glob("*/")))


def shown(query=""):
    scores, notes = compare(f"--filters 'hill?metric=eval/score&cl=x{query}'")
    return scores["x", "Hill-1"], notes


def as_released(folder):
    config = read_json(folder / "config.json")
    del config["code"], config["launched"]
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 2}))


@pytest.mark.parametrize("program", ["mine.py", "-m mine"])
def test_an_edit_gets_new_runs_a_comment_does_not_and_undoing_it_brings_the_old_back(mine, program, capsys):
    assert launch(program) == 1
    edit("peak.py", "100", "100  # metres")
    assert launch(program) == 1
    assert "Skipping 1 finished" in capsys.readouterr().out
    edit("peak.py", "100", "38")
    assert launch(program) == 2
    scores, notes = shown()
    assert scores == [30]
    assert shown("&" + notes.partition("the filter ")[2].split()[0])[0] == [92]
    edit("peak.py", "38", "100")
    assert launch(program) == 2
    assert shown()[0] == [92]


def test_an_unfinished_run_is_not_resumed_under_other_code(mine):
    launch()
    (first,) = Path("runs").iterdir()
    (first / "result.json").unlink()
    edit("mine.py", "(PEAK -", "(PEAK - 62 -")
    assert launch() == 2
    assert "resumed_at" not in read_json(first / "config.json")


def test_a_run_that_is_resumed_by_hand_after_an_edit_is_of_neither_code(mine):
    launch()
    (first,) = Path("runs").iterdir()
    (first / "result.json").unlink()
    edit("peak.py", "100", "38")
    assert "mixes versions" in python("mine.py", "--resume", first).stderr
    assert launch() == 2
    scores, notes = shown()
    assert scores == [30]
    assert "resumed after an edit" in notes


def test_a_released_run_is_found_until_one_of_its_modules_is_written_to(mine):
    launch()
    as_released(*Path("runs").iterdir())
    assert launch() == 1
    time.sleep(0.05)
    edit("peak.py", "100", "38")
    assert launch() == 2


def test_a_program_that_imports_the_script_is_part_of_its_code(mine):
    Path("outer.py").write_text(
        "import mine, peak, runpy\npeak.PEAK = 100\nrunpy.run_module('mine', run_name='__main__')\n"
    )
    assert launch("outer.py") == launch("outer.py") == 1
    edit("outer.py", "100", "38")
    assert launch("outer.py") == 2


HIDDEN = {  # how mine.py comes by its peak: (a line of it, its flags)
    "computed import": ('PEAK = __import__("pe" + "ak").PEAK', ""),
    "model in a flag": ('PEAK = int(Path("leg." + "xml").read_text().split("\'")[1])', " --gate robot.xml"),
    "model in the code": ('PEAK = int(Path("leg.xml").read_text().split("\'")[1])', ""),
}


@pytest.fixture(params=HIDDEN)
def hidden(request, mine):
    """(the program, the file that has its peak, a comment for that file)"""
    line, flags = HIDDEN[request.param]
    edit("mine.py", "from peak import PEAK", line)
    Path("robot.xml").write_text('<mujoco><include file="leg.xml"/></mujoco>')
    Path("leg.xml").write_text("<mujoco><geom size='100'/></mujoco>\n")
    return f"mine.py{flags}", *(("peak.py", "# why\n") if "import" in line else ("leg.xml", "<!-- why -->\n"))


def test_a_file_that_no_import_shows_is_part_of_the_code(hidden):
    program, file, comment = hidden
    assert launch(program) == 1
    edit(file, "\n", f"\n{comment}")
    assert launch(program) == 1
    edit(file, "100", "38")
    assert launch(program) == 2
    scores, notes = shown()
    assert scores == [30]
    assert shown("&" + notes.partition("the filter ")[2].split()[0])[0] == [92]


def test_so_it_is_for_a_program_that_keeps_no_run_folder():
    Path("other.py").write_text("open('calls', 'a').write('a')\n")
    for old, new in [("", ""), ("\n", "  # a comment\n"), ("write('a')", "write('b')")]:
        edit("other.py", old, new)
        launch("other.py")
    assert Path("calls").read_text() == "ab"


def tuner(params_fn=lambda trial: {"x": float(trial.number)}):
    return Tuner(
        "mine.py", "eval/score", {"Hill-1": None}, params_fn, "maximize", "average", 1, study_name="s", test_seeds=0
    )


def test_new_code_gets_a_new_study(mine):
    tuner().tune(1, 1)
    edit("mine.py", "import math", "import math  # a comment")
    assert tuner().tune(1, 1).value == 92
    assert os.listdir("studies") == ["s"]
    edit("peak.py", "100", "38")
    assert tuner().tune(1, 1).value == 30
    assert len(os.listdir("studies")) == 2


def test_so_does_a_module_that_is_imported_by_a_computed_name(mine):
    edit("mine.py", "from peak import PEAK", HIDDEN["computed import"][0])
    assert tuner().tune(1, 1).value == 92
    for old, new, best in [("100", "38", 30), ("38", "48", 40), ("48", "38", 30)]:
        edit("peak.py", old, new)
        assert tuner().tune(1, 1).value == best
    assert len(os.listdir("studies")) == 3


@pytest.mark.parametrize(("peak", "best", "studies"), [("PEAK", 97, 1), ("38", 35, 2)])
def test_a_released_study_is_known_by_its_runs(mine, peak, best, studies):
    tuner().tune(1, 1)
    as_released(*Path("studies/s/runs").glob("*/*"))
    journal = Path("studies/s/journal.log")
    journal.write_text("".join(line for line in journal.read_text().splitlines(True) if '{"code":' not in line))
    edit("mine.py", "(PEAK -", f"({peak} -")
    assert tuner().tune(2, 1).value == best
    assert len(os.listdir("studies")) == studies


@pytest.mark.parametrize("line", ["from peak import PEAK", HIDDEN["computed import"][0]])
def test_an_edit_during_a_study_stops_it_and_fails_no_trial(mine, line):
    edit("mine.py", "from peak import PEAK", line)

    def editing(trial):
        if trial.study.study_name == "s":
            edit("peak.py", "100", "(")
        return {"x": float(trial.number)}

    with pytest.raises(UserError, match="edited during the study"):
        tuner(editing).tune(3, 1)
    edit("peak.py", "(", "100")
    (again := tuner()).tune(3, 1)
    assert [trial.value for trial in again.study.trials] == [92, 97, 100]


OLD, NEW = ({"script": name, "imports": "", "env": ""} for name in ("old", "new"))


def test_rlops_keeps_one_version_over_seeds_envs_and_groups(runs):
    own_run(runs, "a", "A", 1, [10], code=OLD, gamma=0.9)
    own_run(runs, "a", "A", 2, [10], code=OLD, gamma=0.99)
    own_run(runs, "a", "B", 1, [10], code=OLD, gamma=0.99)
    own_run(runs, "a", "A", 3, [30], code=NEW, gamma=0.99, stamp=2)
    scores, notes = compare("--filters a")
    assert scores == {("a", "A"): [30]}
    assert "(the filter code_version=old shows them): A__a__1__1, A__a__2__1, B__a__1__1" in notes
    assert compare("--filters a --group-by gamma")[0] == {("gamma=0.99", "A"): [30]}
    assert compare("--filters a --env-ids B")[0] == {("a", "B"): [10]}
    assert compare("--filters a --env-ids A --mix-code")[0] == {("a", "A"): [10, 30]}
    by_code = compare("--filters a?gamma=0.99 --env-ids A --group-by code-version")[0]
    assert by_code == {("code_version=new", "A"): [30], ("code_version=old", "A"): [10]}


def test_an_edited_env_outdates_only_its_own_runs(runs):
    own_run(runs, "a", "A", 1, [10], code=NEW | {"env": "first"})
    own_run(runs, "a", "B", 1, [20], code=NEW | {"env": "other"})
    own_run(runs, "a", "A", 2, [30], code=NEW | {"env": "second"}, stamp=2)
    assert compare("--filters a")[0] == {("a", "A"): [30], ("a", "B"): [20]}


def test_old_results_do_not_stand_in_for_new_code_that_was_cut_short(runs):
    own_run(runs, "a", "A", 1, [10], code=OLD)
    own_run(runs, "a", "A", 2, [10], code=OLD, finished=False)
    own_run(runs, "a", "A", 3, [30], code=NEW, stamp=2, finished=False)
    with pytest.raises(UserError, match=r"(?s)code_version=old.*A__a__3__2 is unfinished"):
        compare("--filters a --env-ids A")
    assert compare("--filters a --include-unfinished")[0] == {("a", "A"): [30]}


def test_result_files_keep_the_version(runs, undrawn):
    own_run(runs, "a", "A", 1, [10], code=OLD)
    own_run(runs, "a", "A", 2, [30], code=NEW, stamp=2)
    rlops.main(["--filters", "a", "--mix-code", "--write-results", "kept"])
    assert compare("--filters a --runs-dir kept")[0] == {("a", "A"): [30]}
