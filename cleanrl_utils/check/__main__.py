"""Check an edited copy of a script with a few short runs.

    python -m cleanrl_utils.check my_idea.py [the script's flags]

It says whether compiled equals eager, a resumed run equals an unbroken one, --evaluate gives the run's own score, and
every parameter that has a gradient moved. The status is 1 if any does not hold.
"""

import sys
from pathlib import Path

from cleanrl_utils.check import check
from cleanrl_utils.errors import short_errors


def main(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        print(__doc__)
        return 0 if argv[:1] in (["-h"], ["--help"]) else 2
    print(f"Making a few short runs of {argv[0]}. Compiling takes most of the time.", file=sys.stderr)
    findings = check(Path(argv[0]), argv[1:]).findings
    for finding in findings:
        print(f"{'ok  ' if finding.passed else 'FAIL'}  {finding.text}")
    return 0 if all(finding.passed for finding in findings) else 1


if __name__ == "__main__":
    with short_errors():
        sys.exit(main(sys.argv[1:]))
