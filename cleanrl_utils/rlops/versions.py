"""Keeping the runs of an experiment's newest code, and naming the rest."""

from cleanrl_utils.rlops.model import CODE_KEY, ENV_CODE_KEY, Experiment, LoggedRun
from cleanrl_utils.rlops.selection import folder_spelling, spellings
from cleanrl_utils.storage import code_version


def _outdated(runs: list[LoggedRun], key: str) -> list[LoggedRun]:
    """Unfinished runs have a say in what is newest, or old results would stand in for code that has none yet."""
    runs = sorted((run for run in runs if run.code or run.script), key=lambda run: -run.created)
    if not any(run.code for run in runs):  # older result files cannot tell an edit from a new comment
        return []
    newest: code_version.Code = {}
    outdated = []
    for run in runs:
        own = {part: x for part, x in run.code.items() if (part == "env") == (key == ENV_CODE_KEY)}
        is_same = code_version.same(own, newest)
        if key == CODE_KEY and not (run.code and runs[0].code):
            is_same = run.script == runs[0].script
        if is_same:
            newest |= own
        else:
            outdated.append(run)
    return outdated


def _describe(outdated: list[LoggedRun], key: str) -> list[str]:
    names: dict[str | None, list[str]] = {}
    for run in outdated:
        names.setdefault(run.settings.get(key), []).append(run.name)
    lines = []
    for version, members in names.items():
        what = "resumed after an edit" if "+" in (version or "") else "other code than the newest"
        remedy = f"the filter {key}={version} shows them" if version else "--mix-code adds them"
        lines.append(f"left out, as {what} ({remedy}): {', '.join(members)}")
    return lines


def keep_newest(experiment: Experiment, grouped_by: list[str], notes: list[str]) -> None:
    """The script's version holds for all of the experiment's envs and groups, and an env's own for that env."""
    shown = {folder_spelling(name) for env_id in experiment.env_ids for name in spellings(env_id)}
    for key in (key for key in (CODE_KEY, ENV_CODE_KEY) if key not in grouped_by):
        together: dict[str, list[LoggedRun]] = {}
        for run in experiment.runs():
            if (env_id := folder_spelling(run.config.get(experiment.env_key))) in shown:
                together.setdefault(env_id if key == ENV_CODE_KEY else "", []).append(run)
        outdated = [run for runs in together.values() for run in _outdated(runs, key)]
        notes += [f"{' '.join(experiment.label.split())}: {line}" for line in _describe(outdated, key)]
        left_out = set(outdated)
        experiment.candidates = [run for run in experiment.candidates if run not in left_out]
