"""Storing the copy of a held message, so that the message itself can be acked.

A copy that was sent is never sent again for want of an answer: in an alarm, all of them would land.
"""

import asyncio
import logging
from typing import Any

from headrace.amqp.confirming import HeadersTooLarge
from headrace.amqp.declare import declare
from headrace.amqp.link import Link
from headrace.amqp.receiving import RawMessage
from headrace.amqp.sender import Sender
from headrace.config.topology import Topology
from headrace.core.errors import BrokerError, PublishError
from headrace.core.tasks import abandonable
from headrace.core.timing import Backoff
from headrace.telemetry.outage import Outage

log = logging.getLogger("headrace")

_LATE_SECONDS = 3.0  # less than the shortest drain


class Copier:
    """`link` is the consuming connection. Copies go through `sender`, which has its own and no timeout."""

    def __init__(self, queue: str, topology: Topology, link: Link, sender: Sender, outage: Outage) -> None:
        self._queue = queue
        self._topology = topology
        self._link = link
        self._sender = sender
        self._outage = outage
        self._late: set[asyncio.Task[None]] = set()

    async def store(self, delivery: RawMessage, route: bytes, properties: bytes) -> bool:
        """True once the copy is stored, however long that takes. False if its channel goes first."""
        backoff = Backoff()
        try:
            while delivery.channel.is_open:
                try:
                    if await self._publish(delivery, route, properties):
                        return True
                except HeadersTooLarge:
                    raise
                except PublishError as error:
                    self._report(delivery, str(error))
                    await backoff.sleep()
                    await self._repair()
            return False
        finally:
            self._outage.end(delivery)

    async def try_once(self, delivery: RawMessage, route: bytes, properties: bytes) -> bool:
        """Whether the copy was stored promptly. After one that was late, no more are sent until it lands."""
        if self._late:
            return False
        copying = await self._start(delivery, route, properties)
        return copying.done() and copying.exception() is None

    async def _publish(self, delivery: RawMessage, route: bytes, properties: bytes) -> bool:
        copying = await self._start(delivery, route, properties)
        try:
            if not copying.done():
                self._report(delivery, "the broker is not confirming; it may be in a memory or disk alarm")
                either: list[asyncio.Future[Any]] = [copying, delivery.channel.closed]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return copying.done() and copying.result() is None
        finally:
            copying.cancel()

    async def _start(self, delivery: RawMessage, route: bytes, properties: bytes) -> asyncio.Task[None]:
        copying = abandonable(self._sender.publish(route, properties, delivery.body))
        await asyncio.wait([copying], timeout=_LATE_SECONDS)
        if not copying.done():
            self._late.add(copying)
            copying.add_done_callback(self._late.discard)
        return copying

    def _report(self, delivery: RawMessage, reason: str) -> None:
        self._outage.begin(delivery, f"{self._queue}: cannot store a copy of a message: {reason}")

    async def _repair(self) -> None:
        try:
            await declare(self._link, self._topology)
        except BrokerError as error:
            log.debug("%s: cannot declare what is missing: %s", self._queue, error)
