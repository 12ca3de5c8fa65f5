"""One queue's handler slots, and the messages that wait for one.

Each message gets its own task, which no connection owns: a network fault never cancels a handler.
"""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Coroutine
from typing import Any

from headrace.amqp.receiving import RawMessage, raw_of
from headrace.consumer.settlement import Settlement, Unfinished
from headrace.consumer.waits import Interrupted, Waits
from headrace.core.message import Message
from headrace.core.outcomes import Ack, Attempt, GiveBack
from headrace.telemetry import metrics

log = logging.getLogger("headrace")


class Dispatcher:
    def __init__(
        self, queue: str, concurrency: int, attempt: Attempt, settlement: Settlement, waits: Waits
    ) -> None:
        self.running = 0
        self.tasks: set[asyncio.Task[None]] = set()  # running, or settling
        self._queue = queue
        self._concurrency = self._slots = concurrency
        self._attempt = attempt
        self._settlement = settlement
        self._waits = waits
        self._buffer: deque[Message] = deque()
        self._stopping = False
        self._loop = asyncio.get_running_loop()
        # A task starts its successor, which must not inherit the context variables that it set.
        self._context = contextvars.copy_context()
        metrics.CONCURRENCY.labels(queue).set(concurrency)
        metrics.IN_FLIGHT.labels(queue).set_function(lambda: self.running)
        metrics.BUFFERED.labels(queue).set_function(lambda: len(self._buffer))

    @property
    def in_handlers(self) -> int:
        """Those of the running messages that are not merely waiting."""
        return self.running - self._waits.count

    def offer(self, delivery: RawMessage) -> None:
        """Start the message when its turn comes."""
        if self.running < self._slots:
            self._start(Message(delivery))
        else:
            self._buffer.append(Message(delivery))

    def start_alone(self, message: Message) -> asyncio.Task[None]:
        """Start the message during a `hold`."""
        self._waits.guest = message
        return self._start(message)

    def settle(self, message: Message, outcome: Unfinished) -> asyncio.Task[None]:
        """Settle a message that is not going to run."""
        return self._spawn(self._settle(message, outcome))

    def hold(self) -> None:
        """Until `release`, start nothing from the line, and let no wait end."""
        self._slots = 0
        self._waits.gate.clear()

    def release(self) -> None:
        if not self._stopping:
            self._waits.guest = None
            self._waits.gate.set()
            self._slots = self._concurrency
            self._fill()

    def stop(self) -> None:
        """Start nothing ever again."""
        self._stopping = True
        self.hold()

    def give_back(self) -> None:
        """Return all that has not started. Call it with no consumer, or they come straight back."""
        self._waits.interrupt(for_good=self._stopping)
        while self._buffer:
            self.settle(self._buffer.popleft(), GiveBack())

    def forget(self) -> None:
        """Drop all that has not started: its channel is gone, so the broker has it back."""
        self._waits.interrupt()
        self._buffer.clear()

    def _start(self, message: Message) -> asyncio.Task[None]:
        self.running += 1
        return self._spawn(self._process(message))

    async def _settle(self, message: Message, outcome: Unfinished) -> None:
        try:
            await self._settlement.settle(message, outcome)
        except Exception:
            log.exception("%s: cannot settle a message; closing its channel to give it back", self._queue)
            await raw_of(message).channel.close()

    async def _process(self, message: Message) -> None:
        try:
            outcome = await self._attempt(message)
            if isinstance(outcome, Ack):
                # Queued before the next task is, so it is on the wire before that handler can crash us.
                self._settlement.ack(message)
                return
        except Interrupted:
            outcome = GiveBack()
        except Exception:
            log.exception("%s: unexpected error outside the handler; the message goes back", self._queue)
            await asyncio.sleep(1)
            outcome = GiveBack(keep_place=False)
        finally:
            self.running -= 1
            if self._buffer:
                self._fill()
        await self._settle(message, outcome)

    def _fill(self) -> None:
        while self._buffer and self.running < self._slots:
            message = self._buffer.popleft()
            if raw_of(message).channel.is_open:
                self._start(message)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work, context=self._context.copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task
