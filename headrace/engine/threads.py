"""Threads for plain `def` handlers.

`ThreadPoolExecutor` takes several locks and wakes the loop for every call, which costs more than all the
rest of a message's way. Here a burst of calls shares one wake-up in each direction.
"""

import asyncio
import contextvars
import logging
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

from headrace.config.queue import QueueConfig
from headrace.core.message import Message, label
from headrace.core.timing import Deadlines
from headrace.engine.executors import Executor, call_plain
from headrace.engine.handler import Handler

log = logging.getLogger("headrace")

_Answer = asyncio.Future[object]


class ThreadExecutor(Executor):
    """Starts threads as they are needed. A thread cannot be stopped, so one that times out overruns."""

    def __init__(self, handler: Handler, settings: QueueConfig, concurrency: int) -> None:
        super().__init__(handler, settings, concurrency)
        self._threads = 0
        self._calls: dict[_Answer, Message] = {}
        self._overruns: dict[_Answer, asyncio.Future[None]] = {}
        self._deadlines: Deadlines[_Answer] = Deadlines(settings.timeout, self._time_out)
        # Only these three are shared with the threads.
        self._requests: SimpleQueue[tuple[_Answer, contextvars.Context, Message] | None] = SimpleQueue()
        self._results: deque[tuple[_Answer, object]] = deque()
        self._is_waking = False

    async def call(self, message: Message) -> object:
        if len(self._calls) == self._threads:
            name = f"{self._handler.name}_{self._threads}"
            threading.Thread(target=self._work, name=name, daemon=True).start()
            self._threads += 1
        answer = self._loop.create_future()
        self._calls[answer] = message
        self._deadlines.add(answer)
        self._requests.put((answer, contextvars.copy_context(), message))
        return await answer

    def close(self) -> None:
        super().close()
        for _ in range(self._threads):
            self._requests.put(None)
        self._threads = 0

    def _work(self) -> None:
        while (request := self._requests.get()) and not self._closed:
            answer, context, message = request
            self._results.append((answer, context.run(call_plain, self._handler, message)))
            del request, answer, context, message  # or an idle thread would keep its last body in memory
            if not self._is_waking:
                self._is_waking = True
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._is_waking = False  # first, so that a result which comes after the last one here wakes us again
        while self._results:
            answer, result = self._results.popleft()
            del self._calls[answer]
            if self._deadlines.discard(answer):
                if not answer.done():
                    answer.set_result(result)
            elif (overrun := self._overruns.pop(answer, None)) and not overrun.done():
                overrun.set_result(None)

    def _time_out(self, answer: _Answer) -> None:
        if answer.done():
            return
        message = self._calls[answer]
        log.warning(
            "Handler %s timed out on message %s, but its thread goes on and keeps its slot",
            *(self._handler.name, label(message)),
        )
        self._overruns[answer] = overrun = self._loop.create_future()
        self._on_overrun(message, overrun, None)
        answer.set_result(self._timed_out)
