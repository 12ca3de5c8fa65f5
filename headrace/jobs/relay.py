"""The relay's life: publish due jobs, and do the chores. Relays share nothing but the database."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Final

from prometheus_client import REGISTRY

from headrace.amqp.link import Link
from headrace.config import Config
from headrace.core.errors import BrokerError, ConfigError
from headrace.core.timing import Backoff
from headrace.jobs.client import CHANNEL
from headrace.jobs.database import Database, DatabaseError
from headrace.jobs.lost import LostJobs
from headrace.jobs.metrics import Census
from headrace.jobs.pruning import prune
from headrace.jobs.pump import BATCH, Pump
from headrace.jobs.schedules import Schedules
from headrace.jobs.values import json_text
from headrace.publisher import Publisher
from headrace.telemetry.endpoints import serve_endpoints
from headrace.telemetry.outage import Outage
from headrace.telemetry.watchdog import STUCK_AFTER_SECONDS, Watchdog

log = logging.getLogger("headrace")

STOP_SECONDS = 15
POLL_SECONDS = 1.0  # for a claim that ran out, or a notification that never came
_DRAIN_SECONDS = 5
_CONFIRM_SECONDS = 10
_CHORE_SECONDS = 300

# Hops from queue to queue along the index, so a backlog of any size costs one step.
_NEXT_DUE: Final = """
    WITH RECURSIVE head AS (
        (SELECT queue, send_at FROM headrace_jobs.jobs WHERE send_at IS NOT NULL ORDER BY 1, 2 LIMIT 1)
        UNION ALL
        SELECT following.* FROM head, LATERAL (
            SELECT queue, send_at FROM headrace_jobs.jobs
            WHERE send_at IS NOT NULL AND queue > head.queue ORDER BY 1, 2 LIMIT 1) following
    )
    SELECT queue, extract(epoch FROM send_at - now())::float8 FROM head"""

Step = Callable[[], Awaitable[float]]  # returns the seconds until it should run again


class Relay:
    def __init__(self, config: Config) -> None:
        for name, schedule in config.jobs.schedules.items():
            json_text(schedule.payload, f"The payload of schedule {name!r}")
        self._config = config
        self._database = Database(config.jobs, "relay")
        self._listener = Database(config.jobs, "relay listener")
        self._chores = Database(config.jobs, "relay chores", timeout=_CHORE_SECONDS)
        self._publisher = Publisher(config, window=64 * BATCH, timeout=_CONFIRM_SECONDS)
        self._pumps: dict[str, Pump] = {}
        self._woken = asyncio.Event()
        self._outage = Outage()
        self.is_ready = False

    async def run(self) -> None:
        """Relay until cancelled. It fails if it cannot start; after that it waits out every outage."""
        async with AsyncExitStack() as stack:
            steps = await self._prepare(stack)
            log.info("Relaying jobs. Schedules: %s", ", ".join(self._config.jobs.schedules) or "none")
            tasks = [asyncio.create_task(self._repeat(step)) for step in steps]
            try:
                # These tasks never end by themselves; one that does has met a bug, and it is raised.
                for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
            finally:
                await self._stop(tasks)

    async def _prepare(self, stack: AsyncExitStack) -> list[Step]:
        config, watchdog = self._config, Watchdog(())
        probes = {"/healthz": lambda: watchdog.lag < STUCK_AFTER_SECONDS, "/readyz": lambda: self.is_ready}
        stack.enter_context(watchdog.watching())
        stack.enter_context(serve_endpoints(config.metrics, probes))
        for database in (self._database, self._listener, self._chores):
            await stack.enter_async_context(database)
        await self._database.open()
        await stack.enter_async_context(self._publisher)
        link = await stack.enter_async_context(Link(config.broker, "relay"))
        schedules = config.jobs.schedules
        census = Census(self._chores, [*config.queues, *(each.queue for each in schedules.values())])
        REGISTRY.register(census)
        stack.callback(REGISTRY.unregister, census)
        return [
            self._dispatch,
            self._listen,
            Schedules(schedules, self._database).tick,
            LostJobs(config, self._chores, link).sweep,
            partial(prune, self._chores, config.jobs),
            census.refresh,
        ]

    async def _repeat(self, step: Step) -> None:
        backoff = Backoff(longest=2)
        while True:
            try:
                pause = await step()
            except (DatabaseError, BrokerError) as error:
                self._outage.begin(step, str(error), needs_a_person=isinstance(error, ConfigError))
                await backoff.sleep()
            else:
                self._outage.end(step)
                backoff.reset()
                await asyncio.sleep(pause)

    async def _dispatch(self) -> float:
        self._woken.clear()
        try:
            heads = await self._database.query(_NEXT_DUE)
        except DatabaseError:
            self.is_ready = False
            raise
        self.is_ready = True
        for queue, due_in in heads:
            if due_in <= 0:
                if queue not in self._pumps:
                    self._pumps[queue] = Pump(queue, self._config, self._database, self._publisher)
                self._pumps[queue].wake()
        with suppress(TimeoutError):
            async with asyncio.timeout(min([POLL_SECONDS, *(due_in for _, due_in in heads if due_in > 0)])):
                await self._woken.wait()
        return 0.005  # lets a stream of single jobs gather into batches

    async def _listen(self) -> float:
        async with self._listener.connection() as connection:
            await connection.execute(f"LISTEN {CHANNEL}")  # repeating it proves that the server is there
            self._woken.set()
            async for _ in connection.notifies(timeout=5):
                self._woken.set()
        return 0

    async def _stop(self, tasks: list[asyncio.Task[None]]) -> None:
        """The batches in hand are finished, so that a restart sends nothing twice."""
        self.is_ready = False
        for pump in self._pumps.values():
            pump.stop()
        pumping = [pump.task for pump in self._pumps.values() if pump.task]
        for task in tasks:
            task.cancel()
        for task in (await asyncio.wait([*tasks, *pumping], timeout=_DRAIN_SECONDS))[1]:
            task.cancel()
        log.info("Stopped")
