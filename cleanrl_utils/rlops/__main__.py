"""Find the runs, choose among them, and write the outputs."""

import itertools
import shlex
import sys

from cleanrl_utils.errors import require, require_extra, short_errors
from cleanrl_utils.machine import console
from cleanrl_utils.rlops import aggregate, groups, local, remote, selection, versions
from cleanrl_utils.rlops.model import Comparison, Experiment
from cleanrl_utils.rlops.options import Options, parse

REGRESSION_STATUS = 3
WANDB_ENV_IDS = ["Hopper-v2", "Walker2d-v2", "HalfCheetah-v2"]  # the published default


def compare(options: Options, experiments: list[Experiment]) -> Comparison:
    notes: list[str] = []
    here = [x for x in experiments if not x.project]
    on_disk = local.find_runs(options.roots, notes) if here else []
    if not options.env_ids:  # every env that the local experiments have
        ids = set()
        for x in here:
            own = {str(run.config.get(x.env_key)) for run in on_disk if x.matches(run)}
            require(own, "\n".join([f"no runs match {x.label}.", *notes, selection.what_exists(on_disk, x)]))
            ids |= own
        for x in experiments:
            x.env_ids = sorted(ids) or WANDB_ENV_IDS
    grouped_by = [flag.replace("-", "_") for flag in itertools.chain(*options.group_by)]
    for x in experiments:
        x.candidates = remote.find_runs(x, options.offline) if x.project else on_disk
        if not options.mix_code:
            versions.keep_newest(x, grouped_by, notes)
    if grouped_by:
        experiments = groups.split(experiments, grouped_by)
    return selection.select(experiments, options, notes)


def main(argv: list[str]) -> int:
    console.survive_closed_output()
    options, experiments = parse(argv)
    require_extra("rlops", "plot", "matplotlib")
    from cleanrl_utils.rlops import report

    comparison = compare(options, experiments)
    worse, verdict = [], ""
    try:
        if options.check_regression:
            worse = aggregate.regressions(comparison, options.window, options.significance)
            verdict = (
                f"Worse than {comparison.labels[0]}: {'; '.join(worse)}" if worse else "No significant regression."
            )
        report.write(comparison, options, verdict, f"python -m cleanrl_utils.rlops {shlex.join(argv)}")
    finally:
        for note in comparison.notes:
            print(f"note: {note}", file=sys.stderr)
    if options.report:
        print(f"W&B report: {remote.save_report(comparison)}")
    if verdict:
        print(verdict)
    return REGRESSION_STATUS if worse else 0


if __name__ == "__main__":
    with short_errors():
        sys.exit(main(sys.argv[1:]))
