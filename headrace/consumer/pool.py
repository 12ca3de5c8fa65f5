"""A process pool for CPU-bound handlers.

Each process runs one message at a time, so a crash or a timeout is that message's alone.
`ProcessPoolExecutor` would fail every running call, and cannot stop one.
"""

import asyncio
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TypeVar

from headrace.consumer.executors import Executor, call_plain
from headrace.core.errors import ConfigError
from headrace.core.message import Message
from headrace.core.outcomes import Failure
from headrace.engine.handler import Handler

T = TypeVar("T")

_START_TIMEOUT = 120


class ProcessExecutor(Executor):
    async def start(self) -> None:
        try:
            pickled = pickle.dumps(self._handler)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"Handler {self._handler.name} runs in a process pool, so it must be a function at the "
                f"top level of a module: {error}"
            ) from None
        self._threads = ThreadPoolExecutor(self._concurrency, thread_name_prefix="headrace-pool")
        self._children = [_Child(pickled) for _ in range(self._concurrency)]
        self._idle: asyncio.Queue[_Child] = asyncio.Queue()
        for child in self._children:
            self._idle.put_nowait(child)
        if not all(await asyncio.gather(*(self._in_thread(child.revive) for child in self._children))):
            raise ConfigError(f"A pool process could not import handler {self._handler.name}; see its error.")

    async def call(self, message: Message) -> object:
        child = await self._idle.get()
        try:
            return await self._in_thread(lambda: child.call(message, self._timeout, self._timed_out))
        except asyncio.CancelledError:
            child.kill()
            raise
        finally:
            self._idle.put_nowait(child)

    def close(self) -> None:
        for child in getattr(self, "_children", ()):
            child.retire()

    def _in_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, call)


class _Child:
    """The parent's end of one pool process. `revive` and `call` block."""

    def __init__(self, pickled_handler: bytes) -> None:
        self._pickled_handler = pickled_handler
        self._process: multiprocessing.process.BaseProcess | None = None
        self._retired = False

    def revive(self) -> bool:
        """Start the process unless it is running. False if it does not come up."""
        if self._process and self._process.is_alive():
            return True
        if self._retired:
            return False
        context = multiprocessing.get_context("spawn")  # a fork would copy the loop and its sockets
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._pickled_handler, *_log_settings()))
        with theirs:
            process.start()
        self._process = process
        try:
            if self._pipe.poll(_START_TIMEOUT) and self._pipe.recv() and not self._retired:
                return True
        except (EOFError, OSError):
            pass
        self._reap()
        return False

    def call(self, message: Message, timeout: float, timed_out: Failure) -> object:
        if not self.revive():
            return Failure("crash", "the pool process could not be started")
        try:
            self._pipe.send(message)
            answer = self._pipe.recv_bytes() if self._pipe.poll(timeout) else None
        except (EOFError, OSError):
            return Failure("crash", f"the pool process died with exit code {self._reap()}")
        if answer is None:
            self._reap()
            return timed_out
        try:
            return pickle.loads(answer)
        except Exception:
            return None  # a `Failure` always loads, so the handler succeeded

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def retire(self) -> None:
        self._retired = True
        self.kill()

    def _reap(self) -> int | None:
        assert self._process
        self._process.kill()
        self._process.join()
        return self._process.exitcode


def _log_settings() -> tuple[int, logging.Formatter | None]:
    """The level, and the format if it is that of `headrace run`; another may not pickle."""
    root = logging.getLogger()
    ours = (
        each.formatter for each in root.handlers if type(each.formatter).__module__.startswith("headrace.")
    )
    return root.level, next(ours, None)


def _serve(pipe: Connection, pickled_handler: bytes, level: int, formatter: logging.Formatter | None) -> None:
    if formatter:
        logging.basicConfig(level=level)
        logging.getLogger().handlers[0].setFormatter(formatter)
    # A signal to the whole process group must not end work that the parent is about to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    handler: Handler = pickle.loads(pickled_handler)
    pipe.send(True)
    while True:
        try:
            message = pipe.recv()
        except EOFError:
            return
        result = call_plain(handler, message)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # the process ends by a kill
        try:
            answer = pickle.dumps(result)
        except Exception:
            answer = pickle.dumps(None)
        pipe.send_bytes(answer)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
