"""One queue inside a worker: its source, scheduler and pipeline, put together, started and drained."""

import asyncio
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from headrace.amqp.endpoints import first_address
from headrace.amqp.pauses import BrokerPause
from headrace.amqp.reports import ReportSender
from headrace.capacity.sizing import Sizing
from headrace.config import Config
from headrace.config.topology import topology
from headrace.consumer.partitions import PartitionedSource
from headrace.consumer.replies import Replies
from headrace.consumer.source import Links, RabbitSource
from headrace.core.message import Message
from headrace.engine.isolation import IsolationLock
from headrace.engine.partition_scheduler import PartitionScheduler
from headrace.engine.pause import pause_on_failures
from headrace.engine.pipeline import Stage
from headrace.engine.rate_limit import FleetLimit, Limit, ProcessLimit
from headrace.engine.routing import Routes
from headrace.engine.scheduler import Scheduler
from headrace.engine.source import Source
from headrace.telemetry import metrics
from headrace.telemetry.outage import Outage
from headrace.worker.application import Adapter
from headrace.worker.pausing import PauseWatch
from headrace.worker.reporting import Outlet
from headrace.worker.scheduling import schedule
from headrace.worker.stages import Jobs, reporting_to_sentry, traced, with_jobs

if TYPE_CHECKING:
    from redis.asyncio import Redis

_CLOSE_SECONDS = 6.0  # past the drain's deadline, which leaves the lifespan part of `EXIT_SECONDS`


@dataclass(frozen=True)
class Shared:
    """What the queues of one worker have in common."""

    config: Config
    links: Links
    redis: "Redis | None"
    jobs: Jobs
    outage: Outage
    isolation: IsolationLock
    adapters: Mapping[str, Adapter]


@dataclass(frozen=True)
class Drained:
    """How a drain ended: the messages that its deadline cut off, and whether the last acks were stored."""

    cut_off: int
    acks_landed: bool


class QueueRunner:
    """Call `prepare`, start `source`, and end with `drain` or `abandon`."""

    def __init__(self, queue: str, routes: Routes, sizing: Sizing, shared: Shared) -> None:
        self.queue = queue
        self.settings = settings = shared.config.queue(queue)
        self._sizing = sizing
        self._shared = shared
        self._adapter = shared.adapters.get(queue)
        self._pipeline, self.scheduler = schedule(
            queue,
            routes,
            settings,
            sizing.prefetch.concurrency,
            self._stages(routes),
            batch_size=sizing.batch_size,
            ordered=settings.is_ordered,
            limits=self._limits(),
            isolation=shared.isolation,
        )
        self.source: Source
        self.outlet: Outlet | None = None
        is_measured = settings.scaling.mode == "measured"
        if settings.source == "postgres":
            self.source = shared.jobs.source(queue, self.scheduler)
            self.outlet = shared.jobs.outlet(queue)
            store = shared.jobs.pause_store(queue)
        else:
            self.source = self._broker_source()
            # One that declares nothing goes on doing so.
            declares = is_measured or bool(topology(queue, settings).queues)
            store = BrokerPause(queue, shared.links.consuming, tidies=declares)
            if declares:
                self.outlet = ReportSender(
                    queue, shared.links.consuming, shared.links.copying, always=is_measured
                )
        self.pauses = PauseWatch(queue, store, self.scheduler)
        _export(queue, self.scheduler)
        metrics.CONFIGURED.labels(queue).set(settings.handler_time)

    async def prepare(self) -> None:
        await self.source.prepare()
        await self._pipeline.start(self.scheduler.keep_slot)

    async def drain(self) -> Drained:
        """Stop taking messages, finish those that are running, and close the source."""
        deadline = time.monotonic() + self._sizing.drain_seconds
        self.scheduler.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._sizing.drain_seconds):
                await self.source.stop()
                await self.scheduler.finish()
        cut_off = self.abandon()
        return Drained(cut_off, await self.source.close(within=deadline + _CLOSE_SECONDS - time.monotonic()))

    def abandon(self) -> int:
        """Cancel what is running, and say how many that was. They go back when the source closes."""
        self._pipeline.close()
        return self.scheduler.abandon()

    def _broker_source(self) -> Source:
        shared, scheduler = self._shared, self.scheduler
        parts = self.queue, shared.config, self._sizing.prefetch, shared.links
        if isinstance(scheduler, PartitionScheduler):
            return PartitionedSource(*parts, scheduler, shared.outage)
        return RabbitSource(*parts, scheduler, shared.outage, self._adapter)

    def _stages(self, routes: Routes) -> list[Stage]:
        """Only those that the config asks for, innermost first."""
        stages: list[Stage] = []
        if self._adapter:
            stages.append(partial(self._adapter.stage, lambda message: self._pipeline.time_out(message)))
        if pause := self.settings.pause:
            stages.append(partial(pause_on_failures, self.queue, pause, self._pause_for_failures))
        if "sentry_sdk" in sys.modules:
            stages.append(partial(reporting_to_sentry, self.queue))
        on_broker = self.settings.source != "postgres"
        if on_broker and any(call.handler.reply for call in routes.calls):
            stages.append(Replies(self.queue, self._shared.links.copying, routes).stage)
        if self._shared.config.tracing.enabled:
            server = first_address(self._shared.config.broker) if on_broker else None
            stages.append(partial(traced, self.queue, server=server))
        return [*stages, partial(with_jobs, self._shared.jobs, self.queue, self._interrupt)]

    def _interrupt(self, message: Message) -> None:
        self._pipeline.interrupt(message)

    def _pause_for_failures(self, paused: bool) -> None:
        self.scheduler.set_paused("failures", paused)

    def _limits(self) -> list[Limit]:
        shared, limits = self._shared, list[Limit]()
        if self.settings.rate_limit:
            limits.append(ProcessLimit(self.settings.rate_limit))
        if self.settings.fleet_rate_limit and shared.redis:
            key = f"headrace:rate:{shared.config.broker.vhost}:{self.queue}"
            limits.append(FleetLimit(shared.redis, key, self.settings.fleet_rate_limit, shared.outage))
        return limits


def _export(queue: str, scheduler: Scheduler) -> None:
    def in_flight() -> int:
        activity = scheduler.activity()
        return activity.running + activity.overdue

    def buffered() -> int:
        activity = scheduler.activity()
        return activity.waiting + activity.postponed

    metrics.CONCURRENCY.labels(queue).set(scheduler.activity().slots)
    metrics.IN_FLIGHT.labels(queue).set_function(in_flight)
    metrics.BUFFERED.labels(queue).set_function(buffered)
    metrics.OVERDUE.labels(queue).set_function(lambda: scheduler.activity().overdue)
    metrics.PAUSED.labels(queue).set_function(lambda: scheduler.is_paused)
