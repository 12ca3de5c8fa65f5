"""One pass over a queue that has no consumer of its own, such as a dead queue.

The guarantee: a message leaves only if the caller said so, and then only once any copy is confirmed.
`amqp/keeping.py` has the two ways in which the others stay.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from enum import Enum

from headrace.amqp.declare import count
from headrace.amqp.keeping import MOST_BYTES, MOST_MESSAGES, Keeper, keeper_for
from headrace.amqp.link import Link
from headrace.amqp.moving import move
from headrace.amqp.receiving import RawMessage, ReceivingChannel
from headrace.amqp.sender import Sender
from headrace.amqp.turns import take_turn
from headrace.config.broker import BrokerConfig
from headrace.core.errors import BrokerError, ConfigError, PublishError
from headrace.core.timing import Throttle

log = logging.getLogger("headrace")

TURN_SECONDS = 30.0
_CONFIRM_SECONDS = 30.0
_PROGRESS_SECONDS = 0.2
_BURST_SECONDS = 0.1


class Fate(Enum):
    SKIP = "it stays, and does not count toward the limit"
    KEEP = "it stays"
    REMOVE = "it is deleted"


@dataclass(frozen=True)
class Send:
    """The fate of a message that moves to another queue."""

    route: bytes
    properties: bytes
    body: bytes | None = None  # in place of its own


@dataclass(frozen=True)
class Progress:
    """How far a scan has come."""

    total: int = 0  # waiting at the start
    seen: int = 0
    done: int = 0  # chosen, and kept, removed or sent
    is_waiting: bool = False  # for another scan of the same queue to end
    is_over: bool = False


class NoSuchQueue(ConfigError):
    """The queue to be scanned does not exist."""


class Scan:
    """Asks `decide` about each message that was waiting at the start, so it ends though more arrive.

    It stops after `limit` that are not skipped, and sends at most `rate` a second. `decide` must not
    keep a message's body, or the memory in use is no longer bounded. With `copies` false, the caller
    vouches that no delivery limit applies. It waits up to `patience` seconds for another scan to end.
    """

    def __init__(
        self,
        broker: BrokerConfig,
        queue: str,
        decide: Callable[[RawMessage], Fate | Send],
        *,
        limit: int | None = None,
        rate: float | None = None,
        copies: bool = True,
        patience: float = TURN_SECONDS,
        on_progress: Callable[[Progress], object] = lambda _: None,
    ) -> None:
        self.total = 0  # waiting at the start
        self.done = 0  # kept, removed or sent
        self._broker = broker
        self._queue = queue
        self._decide = decide
        self._limit = limit
        self._rate = rate
        self._copies = copies
        self._patience = patience
        self._on_progress = on_progress
        self._telling = Throttle(_PROGRESS_SECONDS)
        self._seen = self._chosen = 0
        self._due = 0.0
        self._sending: dict[asyncio.Task[None], int] = {}  # with the size of each
        self._failure: Exception | None = None
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """Raises the `PublishError` of a message that could not be sent, which stays.

        If it is cancelled, however often, it first puts back what it holds.
        """
        running = asyncio.create_task(self._run())
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            self._stopping.set()
            while not running.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            if not running.cancelled() and (error := running.exception()):
                log.warning("While stopping: %s", error)
            raise
        finally:
            self._tell(is_over=True)
        if self._failure:
            raise self._failure

    async def _run(self) -> None:
        async with AsyncExitStack() as stack:
            # An alarm blocks a connection that has published, acks included. So copies have their own.
            out = await stack.enter_async_context(Link(self._broker, "scan copies"))
            link = await stack.enter_async_context(Link(self._broker, "scan"))
            await self._count(link)  # a missing queue is named before any waiting
            await self._wait_for_others(link)
            if self._stopping.is_set() or await self._count(link) == 0:
                return
            channel = await link.channel(ReceivingChannel)
            keeper = await keeper_for(self._queue, link, channel, out, copies=self._copies)
            self.total = await self._count(link)
            sender = Sender(out, window=MOST_MESSAGES, timeout=_CONFIRM_SECONDS)
            try:
                unseen = await self._visit(keeper, sender)
                await keeper.finish(unseen, self._stopping)
            finally:
                with suppress(BrokerError):
                    await channel.let_acks_land(self._queue)
                await channel.close()
            await keeper.wait_for_returns(link)

    async def _wait_for_others(self, link: Link) -> None:
        """Two scans at once lose nothing, but each misses the messages that the other has taken."""
        lock = f"{self._queue}.reading"
        if await take_turn(link, lock, 0):
            return
        self._tell(is_waiting=True)
        if not await take_turn(link, lock, self._patience, self._stopping) and not self._stopping.is_set():
            log.warning("Another command is reading %s, so this one may miss some messages.", self._queue)

    def _tell(self, *, is_waiting: bool = False, is_over: bool = False) -> None:
        try:
            self._on_progress(Progress(self.total, self._seen, self.done, is_waiting, is_over))
        except Exception as error:  # it stops the scan in good order, as one from `decide` does
            self._fail(error)

    async def _visit(self, keeper: Keeper, sender: Sender) -> int:
        """Returns how many were not reached."""
        left = self.total
        try:
            while left > 0 and await self._wait_for_room():
                if not (taken := await keeper.take(self._wanted(left))):
                    return 0  # someone else has the rest
                left -= len(taken)
                self._seen += len(taken)
                while taken:
                    self._settle(taken.pop(0), keeper, sender)
                if self._telling.is_due():
                    self._tell()
        finally:
            if self._sending:
                await asyncio.wait(self._sending)
        return left

    async def _count(self, link: Link) -> int:
        if (counts := await count(link, self._queue)) is None:
            raise NoSuchQueue(
                f"There is no queue {self._queue!r}. Check the name and the virtual host in broker.url."
            )
        return counts[0]

    async def _wait_for_room(self) -> bool:
        """Wait, holding nothing new, for room and for the rate. False if no more are to be taken."""
        while len(self._sending) > MOST_MESSAGES // 2 or sum(self._sending.values()) > MOST_BYTES:
            await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)
        if self._chosen != self._limit and (early := self._due - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), early)
        return self._goes_on

    @property
    def _goes_on(self) -> bool:
        return self._chosen != self._limit and not self._stopping.is_set()

    def _wanted(self, left: int) -> int:
        paced = max(1, int(self._rate * _BURST_SECONDS)) if self._rate else left
        return min(left, paced, MOST_MESSAGES - len(self._sending))

    def _settle(self, message: RawMessage, keeper: Keeper, sender: Sender) -> None:
        try:
            fate = self._decide(message) if self._goes_on else Fate.SKIP
        except Exception as error:
            fate = Fate.SKIP
            self._fail(error)
        self._chosen += fate is not Fate.SKIP
        if isinstance(fate, Send):
            if self._rate:  # time spent on messages that were skipped earns no burst
                self._due = max(self._due, time.monotonic() - _BURST_SECONDS) + 1 / self._rate
            sending = asyncio.create_task(self._send(message, fate, keeper, sender))
            self._sending[sending] = len(message.body)
            sending.add_done_callback(self._sending.pop)
        elif fate is Fate.REMOVE:
            self._count_if(message.channel.ack(message), message)
        else:
            self.done += fate is Fate.KEEP
            keeper.keep(message)

    async def _send(self, message: RawMessage, fate: Send, keeper: Keeper, sender: Sender) -> None:
        try:
            self._count_if(await move(message, sender, fate.route, fate.properties, fate.body), message)
        except PublishError as error:
            self._fail(error)
            keeper.keep(message)

    def _count_if(self, acked: bool, message: RawMessage) -> None:
        self.done += acked
        if not acked:
            self._fail(message.channel.closed.result().again())

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._stopping.set()
