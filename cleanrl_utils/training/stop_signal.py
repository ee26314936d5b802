"""Ctrl-C and SIGTERM: the first asks a run to save and stop, and a second does not wait."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

ECHO_SECONDS = 1.0  # Slurm, the launcher and torchrun may each pass on the same SIGTERM


def _exit_on_second_sigterm(signals: socket.socket) -> None:
    """In a thread of its own, since Python's handlers do not run while a simulator hangs in compiled code."""
    first = None
    while numbers := signals.recv(64):
        if signal.SIGTERM in numbers and first and time.monotonic() - first > ECHO_SECONDS:
            for worker in multiprocessing.active_children():
                worker.kill()
            os.write(2, b"\nStopped without saving; the last checkpoint is kept.\n")
            os._exit(128 + signal.SIGTERM)
        if signal.SIGTERM in numbers or signal.SIGINT in numbers:
            first = first or time.monotonic()
    signals.close()


@contextmanager
def noting_signals(run: Any) -> Iterator[None]:
    """Set `run.stop_signal` when one arrives."""

    def on_signal(number: int, frame: object) -> None:
        if run.stop_signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        run.stop_signal = number

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, on_signal))
            reader, writer = socket.socketpair()
            stack.enter_context(writer).setblocking(False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            threading.Thread(target=_exit_on_second_sigterm, args=(reader,), daemon=True).start()
        yield
