"""Objects spread over processes, for simulators that hold Python's lock while they step."""

import faulthandler
import multiprocessing.util
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from cleanrl_utils.errors import UserError


def _die_with_parent() -> None:
    """The kernel kills this process when the parent's end of a pipe closes, even if an env holds Python's lock."""
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()):
        import fcntl

        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        if not parent.is_alive():
            sys.exit()


def _serve(pipe: Any, build: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent still needs us while it saves; we end with its pipe
        signal.signal(number, signal.SIG_IGN)
    _die_with_parent()
    faulthandler.enable(sys.__stderr__ or 2)  # a crash in compiled code says where it happened
    member = None
    answer: tuple[Any, Exception | None]
    with suppress(EOFError, ConnectionError):
        while True:
            function, inputs = pipe.recv()
            try:
                member = member or build(*arguments)
                answer = function(member, *inputs), None
            except Exception as error:
                answer = None, error if isinstance(error, UserError) else RuntimeError(traceback.format_exc())
            pipe.send(answer)


@contextmanager
def _hiding_unguarded_main() -> Iterator[None]:
    """A worker imports the main program, and would run all of one that has no `if __name__ == "__main__"`."""
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", None) or "")
    if path.is_file() and b"__main__" not in path.read_bytes():
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Team:
    """One `build(*arguments)` for each item of `members`. The first lives here, and each other in its own process."""

    def __init__(self, build: Callable[..., Any], members: Sequence[tuple[Any, ...]]) -> None:
        self.first = build(*members[0])
        method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        context: Any = multiprocessing.get_context(method)
        if method == "forkserver" and "torch" in sys.modules:
            context.set_forkserver_preload(["torch"])  # each worker imports the script, and they can share this part
        self.workers: list[tuple[Any, Any]] = []
        self.close = multiprocessing.util.Finalize(self, _dismiss, (self.workers,), exitpriority=0)
        with ExitStack() as on_failure, _hiding_unguarded_main():
            on_failure.callback(getattr(self.first, "close", lambda: None))
            for arguments in members[1:]:
                ours, theirs = context.Pipe()
                (process := context.Process(target=_serve, args=(theirs, build, arguments))).start()
                theirs.close()
                self.workers.append((process, ours))
            on_failure.pop_all()

    def map(self, function: Callable[..., Any], inputs: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        """`function(member, *its inputs)` for all members at once."""
        inputs = inputs or [()] * (len(self.workers) + 1)
        for (_, pipe), own in zip(self.workers, inputs[1:], strict=True):
            with suppress(ConnectionError):  # reported below
                pipe.send((function, own))
        results = [function(self.first, *inputs[0])]
        for process, pipe in self.workers:
            try:
                result, error = pipe.recv()
            except (EOFError, ConnectionError):
                process.join(5)
                raise UserError(
                    f"an env worker died (exit code {process.exitcode}); the last checkpoint is kept. "
                    "If memory ran out, lower --num-envs; --num-workers 0 keeps every env in this process"
                ) from None
            if error:
                raise error
            results.append(result)
        return results


def _dismiss(workers: list[tuple[Any, Any]]) -> None:
    for process, pipe in workers:
        pipe.close()
        process.kill()
        process.join()
