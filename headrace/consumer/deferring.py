"""Letting a held message wait in the broker's delay queues, which publishers use for `delay=` too."""

import logging
import time

from headrace.amqp import delays, frames
from headrace.amqp.confirming import HeadersTooLarge
from headrace.amqp.link import Link
from headrace.amqp.properties import for_copy
from headrace.amqp.receiving import raw_of
from headrace.amqp.sender import Sender
from headrace.consumer.copier import Copier, CopyRefused
from headrace.core import headers as names
from headrace.core.errors import BrokerError
from headrace.core.message import Message
from headrace.core.outcomes import Defer, Postpone
from headrace.core.timing import Throttle, now_ms
from headrace.publisher.routes import Routes

log = logging.getLogger("headrace")

_DECLARE_SECONDS = 60.0
_PATIENCE_SECONDS = 3.0
_RETURN_SECONDS = 5.0


class Deferrer:
    """Carries out one queue's `Defer` outcomes. It declares nothing until the first."""

    def __init__(self, queue: str, link: Link, sender: Sender, copier: Copier) -> None:
        self._queue = queue
        self._copier = copier
        self._routes = Routes(link, sender, _DECLARE_SECONDS)
        self._complaints = Throttle()

    async def defer(self, message: Message, outcome: Defer) -> bool | Postpone:
        """If the delay queues take no copy, the message goes round its own queue until they do."""
        queue, raw, lane = self._queue, raw_of(message), delays.lane_for(message.priority)
        seconds = min(outcome.seconds, delays.MAX_DELAY)
        due = time.monotonic() + seconds
        add = {
            names.ATTEMPT: outcome.attempt or message.attempt,
            names.ENQUEUED_AT: now_ms() + round(seconds * 1000),
        }
        try:
            await self._routes.prepare_delay("", queue, seconds, lane)
            exchange, route = delays.route(due - time.monotonic(), lane, delays.destination("", queue))
            drop = (*delays.HEADERS, names.CRASHES)
            copy = for_copy(raw.properties, message.routing_key, add | route, drop=drop)
            return await self._copier.move(
                raw, frames.route(exchange, queue), copy, patience=_PATIENCE_SECONDS
            )
        except HeadersTooLarge:
            raise
        except (BrokerError, CopyRefused) as error:
            if self._complaints.is_due():
                why = str(error) or "The delay queues refuse them."
                log.error("%s: messages that are not yet due stay in this queue. %s", queue, why)
            return Postpone(min(seconds, _RETURN_SECONDS), give_back=seconds > _RETURN_SECONDS)
