"""Human-normalised scores. The table and its medians are from vwxyzjn/ppo-atari-metrics, commit 954759a."""

import itertools
import re

import pytest
from helpers import ROOT, python

from cleanrl_utils import hns
from cleanrl_utils.errors import UserError

TABLE = ROOT / "tests/data/atari_result_table.csv"
TEXT = TABLE.read_text(encoding="utf-8")
MEDIANS = {
    "ppo_atari_envpool_xla_jax": "1.0229348923937533",
    "truncation_variant": "0.9783505154639175",
    "vclip_variant": "0.9258005194735464",
    "baselines_ppo2": "0.7959851540635047",
}
EUROPEAN = TEXT.replace(",", ";").replace(".", ",")
GAMES_LAST = re.sub(r"(?m)^([^,\n]*),(.*)$", r"\2,\1", TEXT)


def with_remarks(text, name):
    header, *rows = text.splitlines()
    remarks = itertools.cycle(["", "3 seeds", '"slow, rerun"', "-", "diverged", "2" if name else "two"])
    return "\n".join([f"{header},{name}", *(f"{row},{next(remarks)}" for row in rows)])


def test_the_published_medians_exactly(tmp_path):
    (tmp_path / "result_table.csv").write_bytes(TABLE.read_bytes())
    output = python("-m", "cleanrl_utils.hns", cwd=tmp_path).stdout
    assert dict(re.findall(r"(\w+): median ([\d.]+), mean [\d.]+, 57 games", output)) == MEDIANS


def test_one_score_by_hand():
    assert hns.normalise("Pong", 14.6) == 1 and hns.normalise("Breakout", 16.1) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("cp1252"),
        TEXT.replace(",", "\t").encode("utf-16"),
        EUROPEAN.encode(),
        ("sep=;\nAtari results;;;;\n;;;;\n" + EUROPEAN.replace("\n", "\n;;;;\n")).encode("utf-8-sig"),
        ("Results, final\n\n" + TEXT + "Median,1,2,3,4\n").encode(),
        re.sub(r"(?m)^(\w+-v5)", r"ALE/\1", TEXT).encode(),
        TEXT.replace("-v5", "NoFrameskip-v4").encode(),
        re.sub(r"(± [\d.]+)", r"\1 (n=3)", TEXT).encode(),
        re.sub(r" ± [\d.]+", "", TEXT).encode(),
        GAMES_LAST.encode(),
        ("Results,,,,\n" + GAMES_LAST + "1,2,3,4,Median\n").encode(),
        with_remarks(TEXT, "Remarks").encode(),
        with_remarks(TEXT, "").encode(),
        with_remarks(GAMES_LAST, "Remarks").encode(),
    ],
    ids=lambda data: "",
)
def test_what_a_spreadsheet_does_changes_nothing(tmp_path, data):
    (path := tmp_path / "table.csv").write_bytes(data)
    assert hns.read_table(path) == hns.read_table(TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("Pong-v5", "Pnog-v5"), "'Pnog-v5' is not one of the 57"),
        (TEXT.replace("Alien-v5", "Alein"), "'Alein' is not one of the 57"),
        ("ppo,game\n20,5,Pong-v5\n", "more cells than the header"),
        ("game,ppo,remarks\nPong-v5,20,5,slow\n", "more cells than the header"),
        ("game,remarks\nPong-v5,slow\n", "holds no scores"),
        (TEXT + "ALE/Pong-v5,1,2,3,4\n", "Pong is also on line"),
        (TEXT.replace("1736.39", "high"), "line 2, column 'ppo_atari_envpool_xla_jax': 'high' is not a number"),
        (TEXT.replace(".", ","), "more cells than the header"),
        (TEXT.split("\n", 1)[1], "no header"),
        ("game;a\nPong-v5;1,234\n", "may be 1234 or 1.234"),
        ("PK\x03\x04", "workbook"),
        ("", "no row that starts with an Atari game"),
    ],
    ids=lambda text: "",
)
def test_a_refusal_names_the_cause(tmp_path, text, message):
    (path := tmp_path / "table.csv").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        hns.read_table(path)


def test_missing_games_are_named(tmp_path, capsys):
    (path := tmp_path / "table.csv").write_text(re.sub(r"(?m)^(Pong-v5,)[^,]*", r"\1", TEXT), encoding="utf-8")
    hns.main([str(path)])
    assert "56 games\n  not comparable with 57-game figures: no score for Pong\n" in capsys.readouterr().out
