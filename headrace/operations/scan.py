"""One pass over a queue. Whatever is not acked goes back, also if the process is killed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from headrace.amqp.declare import count
from headrace.amqp.link import Link
from headrace.amqp.receiving import RawMessage, ReceivingChannel
from headrace.core.errors import BrokerError, ConfigError

_ROUND = 50


class Scan:
    """Visits as many messages as were waiting at the start, so it ends though others keep arriving."""

    def __init__(self, channel: ReceivingChannel, queue: str, total: int) -> None:
        self.total = total
        self._channel = channel
        self._queue = queue

    async def rounds(self) -> AsyncIterator[list[RawMessage]]:
        left = self.total
        while left > 0 and (deliveries := await self._take(min(left, _ROUND))):
            left -= len(deliveries)
            yield deliveries

    def remove(self, delivery: RawMessage) -> None:
        if not self._channel.ack(delivery):
            raise self._channel.closed.result().again()

    async def _take(self, wanted: int) -> list[RawMessage]:
        """A fresh consumer each round: what we leave unacked would fill one consumer's prefetch."""
        taken: list[RawMessage] = []
        full = asyncio.Event()

        def receive(delivery: RawMessage) -> None:
            taken.append(delivery)
            if len(taken) == wanted:
                full.set()

        await self._channel.consume(self._queue, receive, prefetch=wanted)
        while not full.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(full.wait(), 2)
            if not full.is_set() and not (await self._channel.count(self._queue))[0]:
                break  # someone else took the rest
        await self._channel.cancel()
        return taken


@asynccontextmanager
async def scan(link: Link, queue: str) -> AsyncIterator[Scan]:
    if (counts := await count(link, queue)) is None:
        raise ConfigError(f"There is no queue {queue!r}. Check the name and the virtual host in broker.url.")
    async with link.borrow(ReceivingChannel) as channel:
        try:
            yield Scan(channel, queue, counts[0])
        except BaseException:
            with suppress(BrokerError):
                await channel.let_acks_land(queue)
            raise
        await channel.let_acks_land(queue)
