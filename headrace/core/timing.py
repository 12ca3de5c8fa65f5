"""Timers that the consumer and the publisher share."""

import asyncio
import random
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Backoff:
    """Doubling waits with jitter, so that a fleet does not return all at once."""

    def __init__(self, first: float = 0.1, longest: float = 5.0) -> None:
        self._first = self._next = first
        self._longest = longest

    async def sleep(self) -> None:
        wait, self._next = self._next, min(self._next * 2, self._longest)
        await asyncio.sleep(wait * random.uniform(0.5, 1))

    def reset(self) -> None:
        self._next = self._first


class Deadlines(Generic[K]):
    """Many timeouts of one length on one timer: they expire in the order in which they were added."""

    def __init__(self, seconds: float, on_expiry: Callable[[K], object]) -> None:
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._due: dict[K, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, key: K) -> None:
        self._due[key] = time.monotonic() + self._seconds
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def discard(self, key: K) -> bool:
        """Forget `key`. False if it has expired already."""
        return self._due.pop(key, None) is not None

    def _expire(self) -> None:
        self._timer = None
        for key, due in list(self._due.items()):
            if (left := due - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(max(left, 0.001), self._expire)
                return
            del self._due[key]
            self._on_expiry(key)


def now_ms() -> int:
    return time.time_ns() // 1_000_000
