"""The relay's life: publish due jobs, and do the chores. Relays share nothing but the database."""

import asyncio
import logging
from contextlib import AsyncExitStack
from typing import Final

from headrace.amqp.link import Link
from headrace.config import Config
from headrace.core.timing import wait_for
from headrace.jobs.database import Database, DatabaseError
from headrace.jobs.lost import LostJobs
from headrace.jobs.pump import BATCH, Pump
from headrace.jobs.upkeep import Step, Upkeep, repeat
from headrace.publisher import Publisher
from headrace.telemetry.endpoints import serve_endpoints
from headrace.telemetry.outage import Outage
from headrace.telemetry.watchdog import STUCK_AFTER_SECONDS, Watchdog

log = logging.getLogger("headrace")

STOP_SECONDS = 15
_DRAIN_SECONDS = 5
_CONFIRM_SECONDS = 10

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


class Relay:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._database = Database(config.jobs, "relay")
        self._publisher = Publisher(config, window=64 * BATCH, timeout=_CONFIRM_SECONDS)
        self._pumps: dict[str, Pump] = {}
        self._woken = asyncio.Event()
        self._upkeep = Upkeep(config, self._database, lambda _: self._woken.set(), is_relay=True)
        self._outage = Outage()
        self.is_ready = False

    async def run(self) -> None:
        """Relay until cancelled. It fails if it cannot start; after that it waits out every outage."""
        async with AsyncExitStack() as stack:
            steps = await self._prepare(stack)
            log.info("Relaying jobs. Schedules: %s", ", ".join(self._config.jobs.schedules) or "none")
            tasks = [asyncio.create_task(repeat(step, self._outage)) for step in steps]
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
        await stack.enter_async_context(self._database)
        await self._database.open()
        await stack.enter_async_context(self._publisher)
        link = await stack.enter_async_context(Link(config.broker, "relay"))
        return [self._dispatch, LostJobs(config, self._upkeep.chores, link).sweep, *self._upkeep.open(stack)]

    async def _dispatch(self) -> float:
        self._woken.clear()
        try:
            heads = await self._database.query(_NEXT_DUE)
        except DatabaseError:
            self.is_ready = False
            raise
        self.is_ready = True
        # An application may make up queue names, so only pumps with work are kept.
        due = {queue for queue, due_in in heads if due_in <= 0}
        self._pumps = {name: pump for name, pump in self._pumps.items() if name in due or pump.is_busy}
        for queue, due_in in heads:
            if due_in <= 0 and self._config.queue(queue).source == "rabbitmq":
                if queue not in self._pumps:
                    self._pumps[queue] = Pump(queue, self._config, self._database, self._publisher)
                self._pumps[queue].wake()
        waits = [self._config.jobs.poll_interval, *(due_in for _, due_in in heads if due_in > 0)]
        await wait_for(self._woken, min(waits))
        return 0.005  # lets a stream of single jobs gather into batches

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
