"""What runs inside a pool process, and the form of its answers."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from headrace.core import forks
from headrace.engine.django_support import import_application
from headrace.engine.executors import LostResult, call_plain
from headrace.engine.failures import describe
from headrace.engine.handler import Handler

_NUMBER_BYTES = 8


def log_settings() -> tuple[int, logging.Formatter | None]:
    """The worker's level, and its format if that is the one of `headrace run`; another may not pickle."""
    root = logging.getLogger()
    ours = (
        each.formatter for each in root.handlers if type(each.formatter).__module__.startswith("headrace.")
    )
    return root.level, next(ours, None)


def serve(pipe: Connection, pickled_handler: bytes, level: int, formatter: logging.Formatter | None) -> None:
    """Answer each message on the pipe, under the number that it came with, until the pipe closes."""
    os.setsid()  # so that one signal ends this process and all that a handler starts
    if formatter:
        logging.basicConfig(level=level)
        logging.getLogger().handlers[0].setFormatter(formatter)
    # A signal to every process of the service must not end work that the worker is about to drain.
    forks.handle_stop_signals(lambda *_: None)
    # A handler's child that kept the pipe could answer in our place, or hide our death.
    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=pipe.close)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    handler: Handler = import_application(lambda: pickle.loads(pickled_handler))
    pipe.send(True)
    while True:
        try:
            number, message = pipe.recv()
        except EOFError:
            return
        result = call_plain(handler, message)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()  # the process may end by a kill
        pipe.send_bytes(number.to_bytes(_NUMBER_BYTES) + _pickled(result))


def read_answer(answer: bytes) -> tuple[int, object]:
    """In the worker: the number of the call that is answered, and its result."""
    number = int.from_bytes(answer[:_NUMBER_BYTES])
    try:
        return number, pickle.loads(memoryview(answer)[_NUMBER_BYTES:])
    except BaseException as error:  # a `Failure` always loads, so the handler succeeded
        return number, LostResult(f"Its result cannot be unpickled, and was dropped: {describe(error)}")


def _pickled(result: object) -> bytes:
    try:
        return pickle.dumps(result)
    except BaseException as error:
        return pickle.dumps(LostResult(f"Its result cannot be pickled, and was dropped: {describe(error)}"))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)
