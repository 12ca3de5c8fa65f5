"""Waits that happen while a message is held, and that end early when it has to go back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from headrace.amqp.receiving import raw_of
from headrace.core.message import Message


class Interrupted(Exception):
    """The message is not to be started: the worker is stopping or pausing, or its channel is gone."""


class Waits:
    def __init__(self) -> None:
        self.guest: Message | None = None  # the suspect for which the gate is shut
        self.gate = asyncio.Event()
        self.gate.set()
        self._waiting: set[asyncio.Timeout] = set()
        self._closed = False

    @property
    def count(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def holding(self, message: Message) -> AsyncIterator[None]:
        """A block that `interrupt` ends with `Interrupted`. It lasts while a suspect runs alone."""
        if self._closed or not raw_of(message).channel.is_open:
            raise Interrupted
        try:
            async with asyncio.timeout(None) as wait:
                self._waiting.add(wait)
                try:
                    yield
                    await self.held_up(message)
                finally:
                    self._waiting.discard(wait)
        except TimeoutError:
            raise Interrupted from None

    async def held_up(self, message: Message) -> bool:
        """Wait until no suspect runs alone. False if there was no need to."""
        waited = False
        while not self.gate.is_set() and message is not self.guest:
            if self._closed:  # the interrupt is a cancellation, which the Redis client can swallow
                raise Interrupted
            waited = await self.gate.wait()
        return waited

    def interrupt(self, *, for_good: bool = False) -> None:
        """End the present waits, and `for_good` all later ones too."""
        self._closed |= for_good
        while self._waiting:
            self._waiting.pop().reschedule(0)
