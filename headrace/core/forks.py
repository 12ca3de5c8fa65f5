"""Keeping a child that a handler forks from acting as the worker."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

depth = 0
"""How many forks lie behind this process. Code that finds it changed is running in a child."""


def end_child(error: BaseException | None) -> NoReturn:
    """End a forked child that has left the handler, as the interpreter would at the end of a program."""
    code = error.code if isinstance(error, SystemExit) else None if error is None else 1
    try:
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code % 256 if isinstance(code, int) else int(code is not None))


def handle_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    """Handle SIGTERM and SIGINT in this process. A forked child gets Python's usual handling back."""
    for number in STOP_SIGNALS:
        signal.signal(number, handler)
    blocked = threading.local()

    # The signals are blocked across the fork, since `terminate()` can come before the child has reset them.
    def block() -> None:
        blocked.before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked.before)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        for number, usual in ((signal.SIGTERM, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler)):
            if signal.getsignal(number) == handler:
                signal.signal(number, usual)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def _count_fork() -> None:
    global depth
    depth += 1


os.register_at_fork(after_in_child=_count_fork)
