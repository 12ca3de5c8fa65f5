"""Keeping a worker's leases alive. Each renewal also stores progress, and finds jobs that are to stop."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from headrace.core.running_job import RunningJob
from headrace.core.timing import wait_for
from headrace.jobs.database import Database, DatabaseError
from headrace.jobs.leases import Leases

_TICK_SECONDS = 0.25  # also the least time between two writes of progress


class Heartbeat:
    """Renews all that is held four times a lease, in one statement."""

    def __init__(self, database: Database, leases: Leases, seconds: float) -> None:
        self._database = database
        self._leases = leases
        self._seconds = seconds
        self._held: dict[RunningJob, Callable[[], object] | None] = {}
        self._stored: dict[RunningJob, str | None] = {}
        self._woken = asyncio.Event()
        self._failures = database.failures
        self._renewed_at = self._steady_from = time.monotonic()

    @property
    def is_steady(self) -> bool:
        """False for half a lease after the database was away or this process stood still.

        A lease that ran out meanwhile may belong to a live handler, here or in a worker that is about to
        reconnect, so none should be taken over yet.
        """
        self._note_any_gap()
        return time.monotonic() >= self._steady_from

    def hold(self, job: RunningJob, interrupt: Callable[[], object] | None = None) -> None:
        """`interrupt` is called if the job is cancelled or its lease is lost."""
        self._held[job] = interrupt

    def drop(self, job: RunningJob) -> None:
        self._held.pop(job, None)

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        while True:
            await wait_for(self._woken, min(_TICK_SECONDS, self._seconds / 8))
            is_due = self._woken.is_set() or time.monotonic() - self._renewed_at >= self._seconds / 4
            self._woken.clear()
            if is_due or any(job.progress != self._stored.get(job) for job in self._held):
                with suppress(DatabaseError):
                    await self._renew()

    def _note_any_gap(self) -> None:
        now = time.monotonic()
        if self._failures != self._database.failures or now - self._renewed_at > self._seconds * 0.75:
            self._failures, self._steady_from = self._database.failures, now + self._seconds / 2

    async def _renew(self) -> None:
        began, progress = time.monotonic(), {job: job.progress for job in self._held}
        for job in await self._leases.renew(list(progress)) if progress else ():
            job.is_stopping = True
            if interrupt := self._held.get(job):
                interrupt()
        self._note_any_gap()
        self._renewed_at, self._stored = began, progress
