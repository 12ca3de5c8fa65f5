"""The one place where an outcome reaches the broker.

The guarantee: a message is acked only after its handler returned, or after a queue confirmed its copy.
"""

import logging
from collections.abc import Mapping

from headrace.amqp import frames
from headrace.amqp.confirming import HeadersTooLarge
from headrace.amqp.properties import for_copy
from headrace.amqp.receiving import raw_of
from headrace.config import topology
from headrace.config.queue import QueueConfig
from headrace.consumer.attempts import log_failure
from headrace.consumer.copier import Copier
from headrace.core import headers as names
from headrace.core.message import Message, label
from headrace.core.outcomes import Ack, DeadLetter, Delay, Failure, GiveBack, Isolate
from headrace.core.timing import now_ms
from headrace.telemetry import metrics

log = logging.getLogger("headrace")

Unfinished = Delay | DeadLetter | GiveBack | Isolate

_NAMES = {Ack: "ack", Delay: "retry", DeadLetter: "dead_letter", GiveBack: "requeue", Isolate: "isolated"}


class Settlement:
    """Each step returns False if the message's channel is gone, and the broker so has it back."""

    def __init__(self, queue: str, settings: QueueConfig, copier: Copier) -> None:
        self._queue = queue
        self._settings = settings
        self._copier = copier
        self._counters = {kind: metrics.MESSAGES.labels(queue, name) for kind, name in _NAMES.items()}
        self._stale = metrics.MESSAGES.labels(queue, "stale")

    def ack(self, message: Message) -> None:
        """`settle` for an `Ack`, which never has to wait."""
        (self._counters[Ack] if _ack(message) else self._stale).inc()

    async def settle(self, message: Message, outcome: Unfinished) -> None:
        kind: type = type(outcome)
        if isinstance(outcome, Delay | DeadLetter):
            log_failure(self._queue, message, outcome)
        try:
            settled = raw_of(message).channel.is_open and await self._carry_out(message, outcome)
        except HeadersTooLarge as error:
            log.error("%s: message %s has no room for our headers: %s", self._queue, label(message), error)
            # A suspect goes back, and the delivery limit bounds its crashes.
            kind = GiveBack if isinstance(outcome, Isolate) else DeadLetter
            settled = _nack(message, requeue=True) if kind is GiveBack else await self._dead_letter(message)
        (self._counters[kind] if settled else self._stale).inc()

    async def _carry_out(self, message: Message, outcome: Unfinished) -> bool:
        match outcome:
            case Delay():
                return await self._delay(message, outcome)
            case DeadLetter():
                return await self._dead_letter(message, outcome.failure)
            case GiveBack():
                return await self._give_back(message, outcome.keep_place)
            case Isolate():
                suspects = frames.route("", topology.suspect_queue(self._queue))
                return await self._move(message, suspects, _copy(message, {names.REDELIVERED: True}))

    async def _delay(self, message: Message, outcome: Delay) -> bool:
        due = now_ms() + round(outcome.wait * 1000)
        add = {names.ATTEMPT: outcome.attempt, names.ENQUEUED_AT: due} | _about(outcome.failure)
        if outcome.wait > outcome.delay:
            add[names.NOT_BEFORE] = due
        route = frames.route("", topology.delay_queue(self._queue, outcome.delay))
        return await self._move(message, route, _copy(message, add, min(outcome.wait, outcome.delay)))

    async def _dead_letter(self, message: Message, failure: Failure | None = None) -> bool:
        """Without a failure, a copy gets no header of ours, and so fits wherever the original did."""
        if self._settings.dead_letter == "nack":
            return _nack(message, requeue=False)
        if failure:
            copy = _copy(message, {names.ATTEMPT: message.attempt} | _about(failure))
        else:
            copy = for_copy(raw_of(message).properties, None, {})
        route = frames.route(topology.dead_exchange(self._queue), message.routing_key)
        return await self._move(message, route, copy)

    async def _give_back(self, message: Message, keep_place: bool) -> bool:
        """A requeue counts against the delivery limit, so only the first is one. After that, a fresh copy."""
        delivery = raw_of(message)
        if self._settings.single_active_consumer:
            if not keep_place:
                await delivery.channel.close()
            return True  # only a close returns all that are held, in order; a drain ends with one
        if not keep_place or delivery.redelivered:
            copy = _copy(message, {names.REDELIVERED: True})
            if await self._copier.try_once(delivery, frames.route("", self._queue), copy):
                return _ack(message)
        return _nack(message, requeue=True)  # works even if the queue is full or the broker in an alarm

    async def _move(self, message: Message, route: bytes, properties: bytes) -> bool:
        return await self._copier.store(raw_of(message), route, properties) and _ack(message)


def _ack(message: Message) -> bool:
    return raw_of(message).channel.ack(raw_of(message))


def _nack(message: Message, *, requeue: bool) -> bool:
    return raw_of(message).channel.nack(raw_of(message), requeue=requeue)


def _copy(message: Message, add: Mapping[str, object], expire_after: float | None = None) -> bytes:
    spent = (names.NOT_BEFORE, names.REDELIVERED) if names.ATTEMPT in add else ()
    properties = raw_of(message).properties
    return for_copy(properties, message.routing_key, add, drop=spent, expire_after=expire_after)


def _about(failure: Failure | None) -> dict[str, object]:
    if failure is None:
        return {}
    return {names.REASON: failure.reason, names.ERROR: failure.error, names.FAILED_AT: now_ms()}
