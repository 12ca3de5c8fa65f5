"""The table of jobs as the source of one scheduler, with no broker."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from headrace.config import Config
from headrace.core.outcomes import DeadLetter, Failure, GiveBack, Settled
from headrace.core.tasks import Background, cancel_and_wait
from headrace.core.timing import wait_for
from headrace.engine.scheduler import Scheduler
from headrace.jobs.claims import ALONE, MOST_AT_ONCE, POISON, Claimed, Claims
from headrace.jobs.delivery import JobDelivery
from headrace.jobs.recording import Recorder
from headrace.jobs.upkeep import repeat
from headrace.telemetry import metrics
from headrace.telemetry.outage import Outage

log = logging.getLogger("headrace")

_RECHECK_SECONDS = 0.05  # for what the scheduler does not announce: the end of an isolation or an overrun
_POISON = Failure("crash", f"Its worker died {POISON} times in a row, and twice with no other job running.")


class PostgresSource:
    """The `Source` for a queue with `source = "postgres"`.

    It claims no more jobs than the scheduler has free slots for. So a claimed job starts without
    waiting, no worker hoards jobs that another could run, and a higher priority is always next.
    """

    def __init__(
        self,
        queue: str,
        config: Config,
        recorder: Recorder,
        scheduler: Scheduler,
        outage: Outage,
    ) -> None:
        self._queue = queue
        self._settings = settings = config.queue(queue)
        self._poll_interval = config.jobs.poll_interval
        self._capacity = scheduler.activity().slots
        # Under a rate limit a claimed job may have to wait its turn, so about a second's worth is enough.
        calls = min(settings.rate_limit or math.inf, settings.fleet_rate_limit or math.inf)
        self._most_waiting = max(1, calls) * (settings.batch_size or 1)
        self._recorder = recorder
        self._scheduler = scheduler
        self._outage = outage
        self._claims = Claims(queue, recorder.database, config.jobs.lease)
        self._held: set[JobDelivery] = set()
        self._probe_at: float | None = None
        self._woken = asyncio.Event()
        self._claiming = asyncio.Lock()  # `stop` takes it, so that it cancels no statement halfway
        self._tasks: list[asyncio.Task[None]] = []
        self._counters = {
            kind: metrics.MESSAGES.labels(queue, name) for kind, name in metrics.SETTLED.items()
        }
        self._redeliveries = metrics.REDELIVERIES.labels(queue)
        metrics.PREFETCH.labels(queue).set_function(lambda: self._capacity)
        scheduler.on_pause = self.wake

    @property
    def is_consuming(self) -> bool:
        is_taking = bool(self._tasks) and not (self._scheduler.is_paused or self._scheduler.is_stopping)
        return is_taking and self._recorder.database.is_open

    def wake(self) -> None:
        """There may be a job to claim."""
        self._woken.set()

    async def prepare(self) -> None:
        """The recorder has already checked the login and the schema."""

    def start(self, background: Background) -> None:
        self._tasks = [
            background.start(f"{self._queue}: {name}", partial(repeat, step, self._outage))
            for name, step in (("claiming jobs", self._claim), ("running suspects", self._run_suspect))
        ]

    async def stop(self) -> None:
        async with self._claiming:
            await cancel_and_wait(self._tasks)

    async def close(self, within: float) -> bool:
        """A handler's thread may outlive the drain, so the leases that are left have to run out."""
        for delivery in self._held:
            self._recorder.heartbeat.drop(delivery.job)
        return True

    async def _claim(self) -> float:
        """Fill the free slots, and wait until there may be more to do."""
        self._woken.clear()
        wait = self._poll_interval
        if self._scheduler.is_paused:
            wait = await self._probe()
        elif (room := self._room()) > 0:
            self._probe_at, began = None, time.monotonic()
            if await self._take(room, self._scheduler.offer) == room or self._woken.is_set():
                return 0
            async with self._claiming:
                wait = min(wait, await self._claims.next_due(since=time.monotonic() - began))
        elif len(self._held) < self._capacity:
            wait = _RECHECK_SECONDS
        await wait_for(self._woken, wait)
        return 0

    def _room(self) -> int:
        activity = self._scheduler.activity()
        if activity.is_held or self._scheduler.is_stopping:
            return 0
        free = self._capacity - len(self._held) - activity.overdue
        return math.ceil(min(free, MOST_AT_ONCE, self._most_waiting - activity.waiting))

    async def _take(self, most: int, offer: Callable[[JobDelivery], object]) -> int:
        async with self._claiming:
            claimed = await self._claims.take(most, takes_over=self._recorder.heartbeat.is_steady)
            for job in claimed:
                offer(self._hold(job))
        return len(claimed)

    async def _probe(self) -> float:
        """While paused we hold nothing, and try one job now and then. Returns the seconds until the next."""
        self._scheduler.give_back()
        if (pause := self._settings.pause) is None or self._scheduler.is_paused_on_purpose:
            return self._poll_interval
        if self._probe_at is None or time.monotonic() >= self._probe_at:
            if self._probe_at is not None and not self._held:
                await self._take(1, self._scheduler.probe)
            self._probe_at = time.monotonic() + pause.probe_interval
        return self._probe_at - time.monotonic()

    async def _run_suspect(self) -> float:
        """Take one job that was in several crashes, and run it in a way that shows whose doing they are."""
        scheduler = self._scheduler
        if scheduler.is_paused or not self._recorder.heartbeat.is_steady:
            return self._poll_interval
        async with self._claiming:
            if (claimed := await self._claims.take_suspect()) is None:
                return self._poll_interval
            delivery = self._hold(claimed)
        if claimed.crashes >= POISON:
            scheduler.settle(delivery, DeadLetter(_POISON))
        elif claimed.crashes >= ALONE or self._settings.batch_size:  # or each would wait for a batch to fill
            await self._run_alone(claimed, delivery)
        else:
            scheduler.offer(delivery, first=True)
        while delivery in self._held:
            await asyncio.sleep(_RECHECK_SECONDS)
        return 0

    async def _run_alone(self, claimed: Claimed, delivery: JobDelivery) -> None:
        has_begun = False
        try:
            async with self._scheduler.isolated():
                await self._claims.begin_alone(claimed)
                has_begun = True
                log.info("%s: running job %s alone", self._queue, claimed.id)
                await self._scheduler.run_alone(delivery)
        finally:
            if not has_begun:
                self._scheduler.settle(delivery, GiveBack())

    def _hold(self, claimed: Claimed) -> JobDelivery:
        self._held.add(delivery := JobDelivery(self._queue, claimed, self._recorder, self._on_settled))
        if claimed.crashes:
            self._redeliveries.inc()
        return delivery

    def _on_settled(self, delivery: JobDelivery, outcome: Settled) -> None:
        self._held.discard(delivery)
        self._counters[type(outcome)].inc()
        self._woken.set()
