"""Evenly spaced handler calls, in one process or across the fleet. Waiting uses no attempt."""

import asyncio
import time
from typing import TYPE_CHECKING, Protocol

from headrace.consumer.waits import Waits
from headrace.core.errors import needs_extra
from headrace.core.message import Message
from headrace.core.outcomes import Attempt, Outcome
from headrace.core.timing import Backoff
from headrace.telemetry.outage import Outage

if TYPE_CHECKING:
    from redis.asyncio import Redis

# A turn that a late timer missed by less than this can still be used, so high rates are reached.
_CATCH_UP = 0.01

# The same sum as in ProcessLimit, on Redis's clock, in microseconds.
_TAKE_TURN = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local turn = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), now - ARGV[2])
local next = turn + ARGV[1]
redis.call('SET', KEYS[1], string.format('%.1f', next), 'PX', math.ceil((next - now) / 1000) + 60000)
return turn - now
"""


class Limit(Protocol):
    async def take_turn(self) -> float:
        """Reserve the next turn. Returns the seconds until it."""


class ProcessLimit:
    def __init__(self, rate: float) -> None:
        self._gap = 1 / rate
        self._next = 0.0

    async def take_turn(self) -> float:
        now = time.monotonic()
        turn = max(self._next, now - _CATCH_UP)
        self._next = turn + self._gap
        return turn - now


class FleetLimit:
    """While Redis is away nothing runs: the limit is there to protect something."""

    def __init__(self, redis: "Redis", key: str, rate: float, outage: Outage) -> None:
        self._script = redis.register_script(_TAKE_TURN)
        self._key = key
        self._arguments = [1e6 / rate, _CATCH_UP * 1e6]
        self._outage = outage

    async def take_turn(self) -> float:
        from redis import RedisError

        backoff = Backoff()
        while True:
            try:
                micros: int = await self._script(keys=[self._key], args=self._arguments)
            except (RedisError, OSError) as error:
                self._outage.begin(self, f"Redis, which holds the fleet's rate limit, failed: {error}")
                await backoff.sleep()
            else:
                self._outage.end(self)
                return micros / 1e6


def connect_redis(url: str) -> "Redis":
    with needs_extra("redis", "fleet_rate_limit"):
        from redis.asyncio import Redis

    return Redis.from_url(url, socket_timeout=5, socket_connect_timeout=5)


def limit_rate(attempt: Attempt, limit: Limit, waits: Waits) -> Attempt:
    # One turn is reserved at a time, so a stop or a pause wastes at most one.
    in_line = asyncio.Lock()

    async def take_turn() -> None:
        async with in_line:
            if (wait := await limit.take_turn()) > 0:
                await asyncio.sleep(wait)

    async def run(message: Message) -> Outcome:
        async with waits.holding(message):
            await take_turn()
            while await waits.held_up(message):  # turns that were saved up would make a burst
                await take_turn()
        return await attempt(message)

    return run
