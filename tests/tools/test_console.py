"""A closed standard output stops nothing."""

from tool_helpers import python_unheard

PROGRAM = """
import pathlib, sys
from cleanrl_utils.machine.console import survive_closed_output
for _ in range(2000):  # more often than wrappers could nest
    survive_closed_output()
print("held in the buffer until the exit")
print("lost", file=sys.stderr)
pathlib.Path("reached").touch()
"""


def test_prints_to_a_closed_pipe_leave_the_status_at_0(tmp_path):
    assert python_unheard("-c", PROGRAM, cwd=tmp_path) == 0
    assert (tmp_path / "reached").exists()
