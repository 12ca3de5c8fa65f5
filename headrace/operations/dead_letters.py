"""Reading, redriving and purging the dead letters of a work queue."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime

from headrace.amqp import frames
from headrace.amqp.link import Link
from headrace.amqp.moving import move
from headrace.amqp.properties import for_copy
from headrace.amqp.receiving import raw_of
from headrace.amqp.sender import Sender
from headrace.config import Config
from headrace.config.topology import dead_queue
from headrace.core import headers as names
from headrace.core.errors import HeadraceError, PublishError
from headrace.core.timing import now_ms
from headrace.operations.letters import Letter, Selection
from headrace.operations.scan import Scan, scan


class DeadLetters:
    """The first `limit` of a queue's dead letters that match `selection`."""

    def __init__(self, config: Config, queue: str, selection: Selection, limit: int | None) -> None:
        self._config = config
        self._queue = queue
        self._selection = selection
        self._limit = limit
        self.total = 0  # in the dead queue at the start, matching or not

    async def read(self, visit: Callable[[Letter], object]) -> int:
        """Pass each to `visit`, and leave it where it is. Returns how many there were."""
        visited = 0
        async with Link(self._config.broker, "dlq") as link, scan(link, dead_queue(self._queue)) as dead:
            async for letters in self._matching(dead):
                for letter in letters:
                    visit(letter)
                visited += len(letters)
        return visited

    async def redrive(self, rate: float | None) -> int:
        """Send each back as a first attempt. It leaves the dead queue only when its copy is confirmed."""
        moved = 0
        started = time.monotonic()
        broker = self._config.broker
        async with (
            Link(broker, "dlq") as link,
            Link(broker, "redrive") as copies,
            scan(link, dead_queue(self._queue)) as dead,
        ):
            sender = Sender(copies, window=64, timeout=30)

            async def send_back(letter: Letter, turn: int) -> None:
                nonlocal moved
                await asyncio.sleep(started + turn / rate - time.monotonic() if rate else 0)
                delivery = raw_of(letter.message)
                fresh = {names.ENQUEUED_AT: now_ms()}
                copy = for_copy(delivery.properties, letter.routing_key, fresh, drop=names.HISTORY)
                if not await move(delivery, sender, frames.route("", self._queue), copy):
                    raise delivery.channel.closed.result().again()
                moved += 1

            async for letters in self._matching(dead):
                if rate:  # time spent on letters that did not match earns no burst
                    started = max(started, time.monotonic() - moved / rate)
                moves = [send_back(letter, turn) for turn, letter in enumerate(letters, moved)]
                for result in await asyncio.gather(*moves, return_exceptions=True):
                    if isinstance(result, PublishError):
                        raise HeadraceError(f"Stopped after {moved:,}; the rest are still dead. {result}")
                    if result:
                        raise result
        return moved

    async def purge(self, confirm: Callable[[int], Awaitable[bool]]) -> int | None:
        """Delete exactly those that `confirm` was asked about, holding them meanwhile. None for a no."""
        async with Link(self._config.broker, "dlq") as link, scan(link, dead_queue(self._queue)) as dead:
            doomed = []
            async for letters in self._matching(dead):
                for letter in letters:
                    delivery = raw_of(letter.message)
                    delivery.body = delivery.properties = b""  # only the tag is needed
                    doomed.append(delivery)
            if doomed and not await confirm(len(doomed)):
                return None
            for delivery in doomed:
                dead.remove(delivery)
        return len(doomed)

    async def _matching(self, dead: Scan) -> AsyncIterator[list[Letter]]:
        self.total = dead.total
        left = dead.total if self._limit is None else self._limit
        now = datetime.now(UTC)
        async for deliveries in dead.rounds():
            letters = [each for each in map(Letter.read, deliveries) if self._selection.matches(each, now)][
                :left
            ]
            yield letters
            if not (left := left - len(letters)):
                return
