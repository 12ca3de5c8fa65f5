"""One queue inside a worker: its parts put together, started and drained."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace.amqp.link import Link
from headrace.amqp.sender import Sender
from headrace.capacity.sizing import Sizing
from headrace.config import Config
from headrace.config.topology import has_suspect_queue, topology
from headrace.consumer.adaptive import adapt_prefetch
from headrace.consumer.adoption import check_adopted
from headrace.consumer.attempts import Attempts, executor_for
from headrace.consumer.copier import Copier
from headrace.consumer.dispatcher import Dispatcher
from headrace.consumer.extensions import Extension
from headrace.consumer.intake import Intake
from headrace.consumer.ordered import retry_in_place
from headrace.consumer.pause import pause_on_failures
from headrace.consumer.rate_limit import FleetLimit, ProcessLimit, limit_rate
from headrace.consumer.settlement import Settlement
from headrace.consumer.subscription import Subscription
from headrace.consumer.suspects import Floor, Suspects
from headrace.consumer.waits import Waits
from headrace.core.errors import BrokerError
from headrace.core.outcomes import Attempt
from headrace.engine.handler import Handler
from headrace.telemetry.outage import Outage

if TYPE_CHECKING:
    from redis.asyncio import Redis


@dataclass(frozen=True)
class Shared:
    """What the queues of one worker have in common."""

    config: Config
    link: Link
    sender: Sender
    redis: "Redis | None"
    extensions: list[Extension]
    outage: Outage
    floor: Floor


class Lane:
    def __init__(self, queue: str, handler: Handler, sizing: Sizing, shared: Shared) -> None:
        self._queue = queue
        self._sizing = sizing
        self._shared = shared
        self._settings = settings = shared.config.queue(queue)
        link, outage, computed = shared.link, shared.outage, sizing.prefetch
        waits = Waits()
        self._executor = executor_for(handler, settings, computed.concurrency, waits)
        copier = Copier(queue, topology(queue, settings), link, shared.sender, outage)
        settlement = Settlement(queue, settings, copier)
        self._dispatcher = Dispatcher(queue, computed.concurrency, self._attempt(waits), settlement, waits)
        shared.floor.dispatchers.append(self._dispatcher)
        self._suspects = Suspects(queue, link, self._dispatcher, shared.floor)
        self._intake = Intake(queue, settings, self._dispatcher, self._suspects.wake)
        self._subscription = Subscription(
            queue, settings, computed.prefetch, link, self._intake, self._dispatcher, outage
        )
        self.tasks: list[asyncio.Task[None]] = []  # the subscription's first

    @property
    def is_consuming(self) -> bool:
        return self._subscription.is_consuming

    @property
    def is_stuck(self) -> bool:
        return self._executor.is_stuck

    async def prepare(self) -> None:
        """All that can fail for good, before any queue consumes."""
        if not self._settings.declare:
            await check_adopted(self._queue, self._shared.config, self._shared.link)
        await self._subscription.open()
        await self._executor.start()

    def start(self) -> None:
        work: list[Coroutine[Any, Any, None]] = [self._subscription.run()]
        if has_suspect_queue(self._settings):
            # In an outage a suspect could wait for long, and everything else with it.
            outage = self._shared.outage
            work.append(self._suspects.run(lambda: self._subscription.is_wanted and not outage.is_on))
        if self._settings.adaptive_prefetch:
            interval = self._settings.adapt_interval
            work.append(
                adapt_prefetch(self._queue, self._sizing.prefetch, interval, self._intake, self._subscription)
            )
        self.tasks = [asyncio.create_task(each) for each in work]

    async def drain(self) -> int:
        """Stop taking, finish what is running, close the channel. Returns how many were cut off."""
        self._dispatcher.stop()
        self._subscription.stop()
        if self._subscription.channel is None:
            self.tasks[0].cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._sizing.drain_seconds):
                await asyncio.wait([self.tasks[0]])
                self._dispatcher.give_back()
                while self._dispatcher.tasks:
                    await asyncio.wait(self._dispatcher.tasks)
        cut_off = len(self._dispatcher.tasks)
        self.abandon()
        if channel := self._subscription.channel:
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(3):
                    await channel.let_acks_land(self._queue)
            await channel.close()
        return cut_off

    def abandon(self) -> None:
        """Cancel everything. What is unacked goes back to the queue when the channel closes."""
        self._dispatcher.stop()
        for task in (*self.tasks, *self._dispatcher.tasks):
            task.cancel()
        self._executor.close()

    def _attempt(self, waits: Waits) -> Attempt:
        """The handler call, inside only those wrappers that the config asks for."""
        queue, settings, shared = self._queue, self._settings, self._shared
        attempt: Attempt = Attempts(queue, settings, self._executor).run
        if settings.pause:
            attempt = pause_on_failures(
                queue, attempt, settings.pause, lambda paused: self._subscription.set_paused(paused)
            )
        for extend in shared.extensions:
            attempt = extend(queue, attempt, waits)
        if settings.fleet_rate_limit and shared.redis:
            key = f"headrace:rate:{shared.config.broker.vhost}:{queue}"
            attempt = limit_rate(
                attempt, FleetLimit(shared.redis, key, settings.fleet_rate_limit, shared.outage), waits
            )
        if settings.rate_limit:
            attempt = limit_rate(attempt, ProcessLimit(settings.rate_limit), waits)
        if settings.single_active_consumer:
            attempt = retry_in_place(queue, attempt, waits)
        return attempt
