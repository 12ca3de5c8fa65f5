"""Confirmed publishing that outlives connections, with a bounded window and a deadline."""

import asyncio
from functools import partial

from headrace.amqp.confirming import ConfirmingChannel
from headrace.amqp.endpoints import LoginRefused
from headrace.amqp.link import Link
from headrace.core.errors import BrokerError, PublishError, PublishRefused, PublishUnknown
from headrace.core.timing import Backoff, Deadlines
from headrace.core.units import format_duration

NO_TIMEOUT = 365 * 86_400.0


class Sender:
    """Sends each message at most once. A caller that tries again accepts a duplicate."""

    def __init__(self, link: Link, *, window: int, timeout: float) -> None:
        self._link = link
        self._timeout = timeout
        self._channel: ConfirmingChannel | None = None
        self._opening = asyncio.Lock()
        # A publish that timed out keeps its place until the broker answers, which bounds memory in an alarm.
        self._window = asyncio.Semaphore(window)
        self._unanswered: set[asyncio.Future[None]] = set()
        self._deadlines: Deadlines[asyncio.Future[None]] = Deadlines(timeout, self._time_out)
        self._last_failure = ""

    async def open(self) -> ConfirmingChannel:
        """The channel, opened with one try if need be."""
        async with self._opening:
            if self._channel is None or not self._channel.is_open:
                self._channel = await self._new_channel()
            return self._channel

    async def keep_opening(self) -> ConfirmingChannel:
        """The channel, however many tries it takes. A login that has never worked gets only one."""
        backoff = Backoff(longest=2)
        while True:
            try:
                channel = await self.open()
            except BrokerError as error:
                if isinstance(error, LoginRefused) and self._channel is None:
                    raise PublishRefused(str(error)) from None
                self._last_failure = str(error)
                await backoff.sleep()
            else:
                self._last_failure = ""
                return channel

    async def publish(self, route: bytes, properties: bytes, body: bytes) -> None:
        """Return once a queue has stored the message, or raise a `PublishError`."""
        await (await self.send(route, properties, body))

    async def send(
        self, route: bytes, properties: bytes, body: bytes, future: asyncio.Future[None] | None = None
    ) -> asyncio.Future[None]:
        """Wait for a connection and for room in the window. The future has the outcome.

        A caller may bring its own future, which it must end itself if this call is cancelled.
        """
        confirm = future or asyncio.get_running_loop().create_future()
        self._unanswered.add(confirm)
        channel = self._channel
        try:
            if channel and channel.is_open and not self._window.locked():
                await self._window.acquire()
            else:
                channel = await self._wait_for_room()
        except PublishError as error:
            self._resolve(confirm, error)
        except BaseException:
            self._unanswered.discard(confirm)
            if not future:
                confirm.cancel()
            raise
        else:
            self._deadlines.add(confirm)
            channel.publish(route, properties, body, partial(self._answer, confirm))
        return confirm

    async def flush(self) -> None:
        """Wait until every `send` so far has an outcome."""
        if self._unanswered:
            await asyncio.wait(self._unanswered)

    @property
    def obstacle(self) -> str:
        """Why messages are waiting to be sent, as far as that is known."""
        return self._last_failure or "The broker is not confirming; it may be in a memory or disk alarm."

    def not_sent(self) -> PublishUnknown:
        """The error for a message that waited out the timeout before it could be sent."""
        return self._unknown(f"it could not be sent. {self.obstacle}")

    async def _new_channel(self) -> ConfirmingChannel:
        return await self._link.channel(ConfirmingChannel)

    async def _wait_for_room(self) -> ConfirmingChannel:
        try:
            async with asyncio.timeout(self._timeout):
                await self._window.acquire()
                try:
                    return await self.keep_opening()
                except BaseException:
                    self._window.release()
                    raise
        except TimeoutError:
            raise self.not_sent() from None

    def _answer(self, confirm: asyncio.Future[None], error: PublishError | None) -> None:
        self._window.release()
        self._deadlines.discard(confirm)
        self._resolve(confirm, error)

    def _time_out(self, confirm: asyncio.Future[None]) -> None:
        self._resolve(confirm, self._unknown("the broker has not confirmed it."))

    def _resolve(self, confirm: asyncio.Future[None], error: PublishError | None) -> None:
        self._unanswered.discard(confirm)
        if confirm.done():
            return
        if error is None:
            confirm.set_result(None)
        else:
            confirm.set_exception(error)

    def _unknown(self, why: str) -> PublishUnknown:
        return PublishUnknown(f"Publish outcome unknown after {format_duration(self._timeout)}: {why}")
