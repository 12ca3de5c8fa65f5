"""How the workers of a partitioned queue learn of each other.

Each announces itself on the fanout exchange `NAME.members`. This only spreads the work. The order rests on
the broker, which lets one consumer of a partition be active, so two workers that disagree do no harm.
"""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Callable

from headrace.amqp import frames
from headrace.amqp.confirming import Answer, ConfirmingChannel
from headrace.amqp.errors import ACCESS_REFUSED, Closed
from headrace.amqp.link import Link
from headrace.amqp.receiving import RawMessage, ReceivingChannel
from headrace.config.topology import members_exchange
from headrace.core.errors import BrokerError
from headrace.core.tasks import abandonable
from headrace.core.timing import Backoff, wait_for

log = logging.getLogger("headrace")

_ANSWER_SECONDS = 0.3
_MISSED_ANNOUNCEMENTS = 5
_ANNOUNCEMENTS_A_SECOND = 16  # of a large fleet together
_MOST_MEMBERS = 1000
_REFUSED_SECONDS = 60.0
# A member's id, and for how many seconds it is to be counted. 0 says that it is leaving.
_ANNOUNCEMENT = re.compile(rb"([0-9a-f]{32}) (\d{1,3})")
_NO_PROPERTIES = b"\0\0"


class Members:
    """`run` keeps `others` current, and calls `on_change` once they are first known and at each change."""

    def __init__(
        self, queue: str, consuming: Link, publishing: Link, on_change: Callable[[], object]
    ) -> None:
        self.id = uuid.uuid4().hex
        self.others: dict[str, float] = {}  # each with the time at which it is given up
        self.is_known = False
        self._exchange = members_exchange(queue)
        self._consuming = consuming
        self._publishing = publishing
        self._on_change = on_change
        self._is_leaving = False
        self._woken = asyncio.Event()
        self._sending: ConfirmingChannel | None = None
        self._announcing: asyncio.Task[None] | None = None

    def leave(self) -> None:
        """Tell the others at once, so that they stand by to take over."""
        self._is_leaving = True
        if self._sending and self._sending.is_open:  # not left to `run`, which a quick drain ends first
            self._publish(self._sending, 0, lambda _: None)

    async def run(self) -> None:
        backoff = Backoff()
        try:
            while True:
                try:
                    async with self._consuming.borrow(ReceivingChannel) as channel:
                        await self._listen(channel, backoff)
                except BrokerError as error:  # the partitions report outages
                    if isinstance(error, Closed) and error.code == ACCESS_REFUSED:
                        self._work_alone(error)
                        await asyncio.sleep(_REFUSED_SECONDS)
                    await backoff.sleep()
        finally:
            if self._announcing:
                self._announcing.cancel()

    async def _listen(self, channel: ReceivingChannel, backoff: Backoff) -> None:
        own = f"{self._exchange}.{uuid.uuid4().hex[:12]}"
        await channel.declare_exchange(self._exchange, "fanout")
        await channel.declare_private_queue(own, max_length=_MOST_MEMBERS)
        await channel.bind(self._exchange, own, "")
        await channel.consume(own, self._hear, prefetch=100)
        backoff.reset()
        while channel.is_open:
            self._woken.clear()
            interval = max(1.0, len(self.others) / _ANNOUNCEMENTS_A_SECOND)
            if self._announcing is None or self._announcing.done():  # in an alarm they must not pile up
                if self._announcing and (error := self._announcing.exception()):
                    self._announcing = None
                    raise error
                self._announcing = abandonable(self._announce(round(interval * _MISSED_ANNOUNCEMENTS)))
            await asyncio.sleep(_ANSWER_SECONDS)  # which also gathers a crowd of newcomers into one answer
            self._forget_the_silent()
            await wait_for(self._woken, interval - _ANSWER_SECONDS)

    async def _announce(self, seconds: int) -> None:
        if self._sending is None or not self._sending.is_open:
            self._sending = await self._publishing.channel(ConfirmingChannel)
        channel, answered = self._sending, asyncio.Event()
        self._publish(channel, seconds, lambda _: answered.set())
        await answered.wait()
        if not channel.is_open:
            raise channel.closed.result().again()

    def _publish(self, channel: ConfirmingChannel, seconds: int, answer: Answer) -> None:
        body = f"{self.id} {0 if self._is_leaving else seconds}".encode()
        channel.publish(frames.route(self._exchange, ""), _NO_PROPERTIES, body, answer)

    def _hear(self, message: RawMessage) -> None:
        message.channel.ack(message)
        if not (found := _ANNOUNCEMENT.fullmatch(message.body)) or (member := found[1].decode()) == self.id:
            return
        was_known = self.others.pop(member, None) is not None
        if is_staying := int(found[2]) > 0 and len(self.others) < _MOST_MEMBERS:
            self.others[member] = time.monotonic() + int(found[2])
        if is_staying != was_known:
            self._woken.set()  # a newcomer needs to hear of us
            if self.is_known:
                self._on_change()

    def _forget_the_silent(self) -> None:
        heard = {member: until for member, until in self.others.items() if until > time.monotonic()}
        if len(heard) < len(self.others) or not self.is_known:
            self.others, self.is_known = heard, True
            self._on_change()

    def _work_alone(self, error: Closed) -> None:
        log.error(
            "Partitions are not spread over the workers: %s. That needs configure, write and read "
            "permission on %s*",
            *(error, self._exchange),
        )
        self.others, self.is_known = {}, True
        self._on_change()
