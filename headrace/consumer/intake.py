"""The first look at a delivery: run it, set it aside as a suspect, or send it back to wait longer."""

import asyncio
from collections.abc import Callable

from headrace.amqp.receiving import RawMessage, raw_of
from headrace.config.queue import QueueConfig
from headrace.config.topology import delay_queues, has_suspect_queue
from headrace.consumer.dispatcher import Dispatcher
from headrace.core import headers as names
from headrace.core.message import Message
from headrace.core.outcomes import Delay, Isolate, long_enough
from headrace.core.timing import now_ms
from headrace.telemetry import metrics

# One lost consumer is an ordinary event. A message that was held by two may be what killed them.
SUSPECT_AFTER_RETURNS = 2
_CLOCK_TOLERANCE = 0.25
_NOT_BEFORE = names.NOT_BEFORE.encode()


class Intake:
    def __init__(
        self, queue: str, settings: QueueConfig, dispatcher: Dispatcher, on_suspect: Callable[[], object]
    ) -> None:
        self.messages = self.bytes = 0
        self._dispatcher = dispatcher
        self._on_suspect = on_suspect
        self._isolates = has_suspect_queue(settings)
        self._delays = list(delay_queues(queue, settings).values())
        self._redeliveries = metrics.REDELIVERIES.labels(queue)

    def receive(self, delivery: RawMessage) -> None:
        self.messages += 1
        self.bytes += len(delivery.body)
        if not ((delivery.redelivered or _NOT_BEFORE in delivery.properties) and self.divert(delivery)):
            self._dispatcher.offer(delivery)

    def divert(self, delivery: RawMessage) -> asyncio.Task[None] | None:
        """The task that settles the delivery, if it is not to run now."""
        message = Message(delivery)
        if delivery.redelivered:
            self._redeliveries.inc()
            if (
                self._isolates
                and names.as_count(raw_of(message).header(names.DELIVERY_COUNT)) >= SUSPECT_AFTER_RETURNS
            ):
                moving = self._dispatcher.settle(message, Isolate())
                moving.add_done_callback(lambda _: self._on_suspect())
                return moving
        early = (names.as_count(raw_of(message).header(names.NOT_BEFORE)) - now_ms()) / 1000
        if early > _CLOCK_TOLERANCE and self._delays:
            delay = long_enough(early, self._delays)
            return self._dispatcher.settle(message, Delay(None, message.attempt, delay, early))
        return None
