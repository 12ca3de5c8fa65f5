"""Where a handler runs: on the loop or in a thread. `pool` adds processes."""

import asyncio
import contextvars
import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headrace.consumer.waits import Waits
from headrace.core.message import Message
from headrace.core.outcomes import Failure, classify
from headrace.core.timing import Deadlines
from headrace.core.units import format_duration
from headrace.engine.handler import Handler

log = logging.getLogger("headrace")


class Executor:
    def __init__(self, handler: Handler, concurrency: int, timeout: float, waits: Waits) -> None:
        self._handler = handler
        self._concurrency = concurrency
        self._timeout = timeout
        self._waits = waits
        self._timed_out = Failure("timeout", f"still running after {format_duration(timeout)}")
        self._closed = False

    @property
    def is_stuck(self) -> bool:
        """Whether only a restart can make it run a handler again."""
        return False

    async def start(self) -> None:
        pass

    async def call(self, message: Message) -> object:
        """The handler's return value, or a `Failure`."""
        raise NotImplementedError

    def close(self) -> None:
        self._closed = True


class LoopExecutor(Executor):
    """An `async def` handler runs in the message's own task, and its timeout cancels that."""

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadlines: Deadlines[asyncio.Task[Any]] = Deadlines(self._timeout, lambda task: task.cancel())

    async def call(self, message: Message) -> object:
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._deadlines.add(task)
        try:
            result = await self._handler.call(message)
        except GeneratorExit:
            raise
        except BaseException as error:
            result = classify(error, self._handler.permanent)
        finally:
            in_time = self._deadlines.discard(task)
        # A handler that was cancelled did not finish, even if it swallowed that and returned.
        if self._closed:
            raise asyncio.CancelledError
        while task.cancelling():
            task.uncancel()
        return result if in_time else self._timed_out


class ThreadExecutor(Executor):
    """A thread cannot be stopped. One that times out keeps its slot until it returns."""

    async def start(self) -> None:
        self._threads = ThreadPoolExecutor(self._concurrency, thread_name_prefix=self._handler.name)
        self._running: set[asyncio.Future[object]] = set()
        self._overdue: set[asyncio.Future[object]] = set()

    @property
    def is_stuck(self) -> bool:
        return len(self._overdue) == self._concurrency

    async def call(self, message: Message) -> object:
        while len(self._running) == self._concurrency:  # before the clock starts
            async with self._waits.holding(message):
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        running = asyncio.get_running_loop().run_in_executor(
            self._threads, contextvars.copy_context().run, call_plain, self._handler, message
        )
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        await asyncio.wait([running], timeout=self._timeout)
        if running.done():
            return running.result()
        log.warning("Handler %s timed out, but its thread goes on and keeps its slot", self._handler.name)
        self._overdue.add(running)
        running.add_done_callback(self._overdue.discard)
        return self._timed_out


def call_plain(handler: Handler, message: Message) -> object:
    """Run a plain `def` handler here."""
    try:
        result = handler.call(message)
        if inspect.iscoroutine(result):
            # A plain wrapper around an `async def`. Acking now would drop work that never ran.
            result.close()
            raise TypeError(f"{handler.name} returned a coroutine. Make it, and its decorators, `async def`.")
    except BaseException as error:
        return classify(error, handler.permanent)
    return result
