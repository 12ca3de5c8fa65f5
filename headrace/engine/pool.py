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
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psutil

from headrace.config.queue import QueueConfig
from headrace.core.errors import ConfigError
from headrace.core.message import Message
from headrace.core.outcomes import Failure
from headrace.core.units import format_size
from headrace.engine import fork_server, pool_process
from headrace.engine.call import Call
from headrace.engine.executors import CLEANUP_SECONDS, Executor, OnOverrun

log = logging.getLogger("headrace")

T = TypeVar("T")

_START_SECONDS = 120
_EXIT_SECONDS = 2


class ProcessExecutor(Executor):
    """Keeps `concurrency` processes, and replaces one that dies, times out or has reached its limits."""

    def __init__(self, calls: Sequence[Call], settings: QueueConfig, concurrency: int) -> None:
        super().__init__(calls, settings, concurrency)
        self._calls = calls
        self._name = calls[0].name
        self._running: dict[Message, _Child] = {}
        self._children: list[_Child] = []
        self._idle: asyncio.Queue[_Child] = asyncio.Queue()

    async def start(self, on_overrun: OnOverrun) -> None:
        await super().start(on_overrun)
        try:
            pickled = pickle.dumps(self._calls)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"Handler {self._name} runs in a process pool, so it must be a function at the top level "
                f"of a module, as must its providers, its decode and its plain middleware: {error}"
            ) from None
        self._children = [_Child(pickled) for _ in range(self._concurrency)]
        for child in self._children:
            self._idle.put_nowait(child)
        if not all(await asyncio.gather(*(child.in_thread(child.revive) for child in self._children))):
            raise ConfigError(f"A pool process could not set up handler {self._name}; see its error.")

    async def call(self, call: Call, message: Message) -> object:
        child = await self._idle.get()
        why: str | None = "was cut off"  # as by a middleware's deadline, while its thread is still busy
        try:
            result = await self._call_in(child, call, message)
            why = self._reason_to_replace(child)
            return result
        finally:
            if why and not self._closed:
                log.info("Replacing a pool process of handler %s, which %s", self._name, why)
                child.in_thread(child.replace).add_done_callback(lambda _: self._idle.put_nowait(child))
            else:
                self._idle.put_nowait(child)

    def interrupt(self, message: Message) -> bool:
        if child := self._running.get(message):
            child.kill()
        return child is not None

    def close(self) -> None:
        """Idle processes get a moment to close what their providers have opened, and to send their spans."""
        super().close()
        if any(call.has_layers or call.has_shared_layers for call in self._calls):
            leaving = [self._idle.get_nowait() for _ in range(self._idle.qsize())]
            deadline = time.monotonic() + _EXIT_SECONDS
            for child in leaving:
                child.dismiss()
            for child in leaving:
                child.wait_for_exit(deadline - time.monotonic())
        for child in self._children:
            child.retire()

    async def _call_in(self, child: "_Child", call: Call, message: Message) -> object:
        if not child.is_alive and not await child.in_thread(child.revive):
            return Failure("crash", "the pool process could not be started")
        answer = child.in_thread(lambda: child.call(self._calls.index(call), message))
        self._running[message] = child
        is_late = True
        try:
            await asyncio.wait([answer], timeout=self._settings.timeout)
            if (is_late := not answer.done()) and call.has_layers:
                child.time_out()
                await asyncio.wait([answer], timeout=CLEANUP_SECONDS)
        finally:
            del self._running[message]
            has_answered = answer.done()
            if is_late:
                child.kill()
        result = await answer  # at once after a kill, which ends the thread's wait
        if is_late and has_answered:
            await child.in_thread(lambda: child.wait_for_exit(_EXIT_SECONDS))
        return result if has_answered else self._timed_out

    def _reason_to_replace(self, child: "_Child") -> str | None:
        messages, memory = self._settings.max_process_messages, self._settings.max_process_memory
        if messages and child.calls >= messages:
            return f"has run {child.calls:,} messages"
        if memory and (used := child.memory()) > memory:
            return f"has grown to {format_size(used)}"
        return None


class _Child:
    """The worker's end of one pool process. `revive`, `call` and `replace` block, so they go `in_thread`."""

    def __init__(self, pickled_calls: bytes) -> None:
        self.calls = 0
        self._pickled_calls = pickled_calls
        self._process: multiprocessing.process.BaseProcess | fork_server.ForkedProcess | None = None
        self._ending = threading.Lock()  # so that no signal goes to an id that was freed meanwhile
        self._retired = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="headrace-pool")

    def in_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        """There is one thread, so a call also waits for an earlier one that nobody awaits any more."""
        return asyncio.wrap_future(self._thread.submit(call))

    @property
    def is_alive(self) -> bool:
        return bool(self._process and self._process.is_alive())

    def memory(self) -> int:
        """Its resident bytes; 0 if it has ended."""
        with suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss) if self._process else 0
        return 0

    def revive(self) -> bool:
        """Start a new process in the place of the last. False if it does not come up."""
        self._reap()
        if self._retired:
            return False
        context = multiprocessing.get_context("spawn")  # a fork would copy the loop and its sockets
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, self._pickled_calls, *pool_process.log_settings())
        with theirs:
            if fork_server.running:
                self._process = fork_server.running.fork(pool_process.serve, *arguments)
            else:
                process = context.Process(target=pool_process.serve, args=arguments)
                process.start()
                self._process = process
        with suppress(EOFError, OSError):
            if self._pipe.poll(_START_SECONDS) and self._pipe.recv() and not self._retired:
                return True
        self._reap()
        return False

    def call(self, position: int, message: Message) -> object:
        self.calls += 1
        try:
            self._pipe.send((self.calls, position, message))
            answer = self._pipe.recv_bytes()
        except (EOFError, OSError):
            return Failure("crash", f"the pool process died with exit code {self._reap(wait=True)}")
        number, result = pool_process.read_answer(answer)
        if number != self.calls:
            self._reap()
            return Failure("crash", "the pool process answered for another message, so it was replaced")
        return result

    def time_out(self) -> None:
        """Interrupt the handler, so that its middleware and providers see the timeout."""
        with self._ending, suppress(OSError):
            if self._process and self._process.pid and self.is_alive:
                os.kill(self._process.pid, pool_process.TIMEOUT_SIGNAL)

    def dismiss(self) -> None:
        """Tell an idle process to exit."""
        if self._process:
            self._pipe.close()

    def wait_for_exit(self, seconds: float) -> None:
        if process := self._process:
            process.join(max(0.0, seconds))

    def replace(self) -> None:
        """Let the process exit by itself, so that its exit handlers run, and start another."""
        self._pipe.close()
        self._reap(wait=True)
        with suppress(OSError):  # the next call tries again, and reports it
            self.revive()

    def kill(self) -> None:
        """End the process and all that it started, also what has left its process group."""
        with self._ending:
            if not self._process or not (pid := self._process.pid):
                return
            descendants: list[psutil.Process] = []
            with suppress(psutil.Error):
                descendants = psutil.Process(pid).children(recursive=True) if self.is_alive else []
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            self._process.kill()  # it has no group of its own until it has started up
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()

    def retire(self) -> None:
        self._retired = True
        self.kill()
        self._thread.shutdown(wait=False)

    def _reap(self, *, wait: bool = False) -> int | None:
        if (process := self._process) is None:
            return None
        if wait:
            process.join(_EXIT_SECONDS)
        self.kill()
        with self._ending:
            self._process, self.calls = None, 0
        process.join()
        self._pipe.close()
        return process.exitcode
