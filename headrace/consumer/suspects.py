"""Finding the message that kills the process, without harming those that were held with it.

A crash counts against every message that the process held. So a message that was held by two lost
consumers moves to the suspect queue, from where it is fetched only when nothing else is running.
A crash then counts against it alone, and that queue's small delivery limit dead-letters it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from headrace.amqp.link import Link
from headrace.amqp.receiving import ReceivingChannel
from headrace.config.topology import suspect_queue
from headrace.consumer.dispatcher import Dispatcher
from headrace.core.errors import BrokerError
from headrace.core.message import Message, label
from headrace.core.tasks import abandonable

log = logging.getLogger("headrace")

POLL_SECONDS = 5.0
_RECHECK_SECONDS = 0.02
_SETTLE_SECONDS = 1.0


class Floor:
    """The right to run alone in this process, across all its queues."""

    def __init__(self) -> None:
        self.dispatchers: list[Dispatcher] = []
        self._lock = asyncio.Lock()

    @property
    def is_clear(self) -> bool:
        return not any(dispatcher.in_handlers for dispatcher in self.dispatchers)

    @asynccontextmanager
    async def claim(self) -> AsyncIterator[None]:
        """Nothing new starts inside the block."""
        async with self._lock:
            for dispatcher in self.dispatchers:
                dispatcher.hold()
            try:
                yield
            finally:
                for dispatcher in self.dispatchers:
                    dispatcher.release()

    async def settled(self) -> None:
        """Give the last acks a moment to go out, since a crash would undo them."""
        if tasks := [task for dispatcher in self.dispatchers for task in dispatcher.tasks]:
            await asyncio.wait(tasks, timeout=_SETTLE_SECONDS)


class Suspects:
    def __init__(self, queue: str, link: Link, dispatcher: Dispatcher, floor: Floor) -> None:
        self._queue = suspect_queue(queue)
        self._link = link
        self._dispatcher = dispatcher
        self._floor = floor
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self, may_run: Callable[[], bool]) -> None:
        """It polls, because a consumer would hold a suspect while others run."""
        channel = None
        while True:
            self._woken.clear()
            with suppress(BrokerError):  # the subscription reports outages
                if may_run():
                    if channel is None or not channel.is_open:
                        channel = await self._link.channel(ReceivingChannel)
                    if await self._waiting(channel):
                        async with self._floor.claim():
                            await self._run_each(channel, may_run)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()

    async def _run_each(self, channel: ReceivingChannel, may_run: Callable[[], bool]) -> None:
        pause = _RECHECK_SECONDS
        while not self._floor.is_clear:
            await asyncio.sleep(pause := min(pause * 2, 1))
            if not await self._waiting(channel):
                return  # another worker was idle first
        await self._floor.settled()
        while may_run() and (delivery := await channel.get(self._queue)):
            message = Message(delivery)
            log.info("%s: running message %s alone", self._queue, label(message))
            await asyncio.wait([self._dispatcher.start_alone(message)])

    async def _waiting(self, channel: ReceivingChannel) -> int:
        # Shielded: a cancelled call would close the channel under the ack of the last suspect.
        counting = abandonable(channel.count(self._queue))
        ready, _ = await asyncio.shield(counting)
        return ready
