"""A worker's life: start, consume, drain."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from headrace.amqp.link import Link
from headrace.amqp.sender import NO_TIMEOUT, Sender
from headrace.capacity.sizing import pod_resources, size_queues
from headrace.config import Config
from headrace.consumer.extensions import open_extensions
from headrace.consumer.lane import Lane, Shared
from headrace.consumer.rate_limit import connect_redis
from headrace.consumer.suspects import Floor
from headrace.core.errors import HeadraceError
from headrace.core.units import format_size
from headrace.engine.handler import Handler
from headrace.telemetry.endpoints import serve_endpoints
from headrace.telemetry.outage import Outage
from headrace.telemetry.watchdog import STUCK_AFTER_SECONDS, Watchdog

log = logging.getLogger("headrace")

Lifespan = Callable[[], AbstractAsyncContextManager[object]]

_COPY_WINDOW = 256


class Runtime:
    def __init__(self, handlers: Mapping[str, Handler], lifespan: Lifespan, config: Config) -> None:
        self._handlers = handlers
        self._lifespan = lifespan
        self._config = config
        self._pod = pod_resources(config, handlers)
        self._sizings = size_queues(config, handlers, self._pod)
        self.drain_seconds = max(sizing.drain_seconds for sizing in self._sizings.values())
        self._watchdog = Watchdog((each.name, each.function) for each in handlers.values())
        self._lanes: list[Lane] = []

    async def run(self) -> None:
        """Consume until cancelled, then drain. A second cancellation stops at once."""
        self._log_sizing()
        stack = AsyncExitStack()
        try:
            await self._prepare(stack)
            await self._consume()
        finally:
            # Not `async with`: the cancellation would be raised at the lifespan's yield, skipping the rest.
            await stack.aclose()

    async def _consume(self) -> None:
        for lane in self._lanes:
            lane.start()
        try:
            # These tasks never end by themselves; one that does has met a bug, and it is raised.
            tasks = [task for lane in self._lanes for task in lane.tasks]
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            await self._drain()

    async def _prepare(self, stack: AsyncExitStack) -> None:
        """Closed in reverse: the lanes, the connections, and only then what the handlers use."""
        config = self._config
        stack.enter_context(self._watchdog.watching())
        stack.enter_context(
            serve_endpoints(config.metrics, {"/healthz": self._is_live, "/readyz": self._is_ready})
        )
        await stack.enter_async_context(self._lifespan())
        extensions = await open_extensions(config, stack)
        redis = None
        if config.redis.url and any(config.queue(queue).fleet_rate_limit for queue in self._handlers):
            redis = connect_redis(config.redis.url.get_secret_value())
            stack.push_async_callback(redis.aclose)
        # An alarm blocks a connection that has published, acks included. So copies have their own.
        copies = await stack.enter_async_context(Link(config.broker, "copies"))
        link = await stack.enter_async_context(Link(config.broker, "consumer"))
        sender = Sender(copies, window=_COPY_WINDOW, timeout=NO_TIMEOUT)
        shared = Shared(config, link, sender, redis, extensions, Outage(), Floor())
        for queue, handler in self._handlers.items():
            lane = Lane(queue, handler, self._sizings[queue], shared)
            stack.callback(lane.abandon)
            await lane.prepare()
            self._lanes.append(lane)

    async def _drain(self) -> None:
        log.info("Stopping: finishing what is running, for at most %g s", self.drain_seconds)
        if cut_off := sum(await asyncio.gather(*(lane.drain() for lane in self._lanes))):
            raise HeadraceError(f"The drain deadline passed. {cut_off} unfinished went back to the queue.")
        log.info("Drained")

    def _is_live(self) -> bool:
        return self._watchdog.lag < STUCK_AFTER_SECONDS and not any(lane.is_stuck for lane in self._lanes)

    def _is_ready(self) -> bool:
        return len(self._lanes) == len(self._handlers) and all(lane.is_consuming for lane in self._lanes)

    def _log_sizing(self) -> None:
        pod = self._pod
        log.info(
            "%g CPUs (%s), %s (%s)", pod.cpus, pod.cpus_source, format_size(pod.memory), pod.memory_source
        )
        for queue, sizing in self._sizings.items():
            computed = sizing.prefetch
            log.info(
                "%s: prefetch %d, concurrency %d, limited by %s. %s",
                *(queue, computed.prefetch, computed.concurrency, computed.limited_by),
                ". ".join(computed.working),
                extra={"queue": queue, "prefetch": computed.prefetch, "concurrency": computed.concurrency},
            )
            for warning in computed.warnings:
                log.warning("%s: %s", queue, warning)
            if self._config.queue(queue).workload == "cpu" and self._handlers[queue].is_async:
                log.warning("%s: an async handler uses one core; a plain def gets a process pool", queue)
