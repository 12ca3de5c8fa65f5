"""Finding jobs whose message is gone: purged, dead-lettered by the broker, or taken by a stranger.

The broker cannot be asked for one message. But within a priority a queue is first in, first out: if it
holds N, then all but the N newest jobs of each priority have left it. One of those that no worker has started
a good while later is lost. A wrong guess costs a second message and nothing else.
"""

import logging
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Final

from headrace.amqp.declare import count
from headrace.amqp.link import Link
from headrace.config import Config
from headrace.config.topology import dead_queue, has_suspect_queue, suspect_queue, work_queues
from headrace.jobs import metrics
from headrace.jobs.database import Database

log = logging.getLogger("headrace")

# Each waits twice as long as the last, so together they outlast any stay in a worker's buffer.
MAX_RESENDS = 5
_ROWS = 2000

_QUEUES: Final = "SELECT DISTINCT queue, priority, now() FROM headrace_jobs.jobs WHERE sent_at < now()"
_HORIZON: Final = """
    SELECT CASE WHEN %(ready)s = 0 THEN %(at)s ELSE min(sent_at) END FROM (
        SELECT sent_at FROM headrace_jobs.jobs
        WHERE queue = %(queue)s AND priority = %(priority)s
            AND sent_at < %(at)s AND (lease_until IS NULL OR lease_until < %(at)s)
        ORDER BY sent_at DESC LIMIT %(ready)s) _"""

# A job that outlived two workers and then lost its message is poison, which the broker dead-lettered.
_REPLACE: Final = """
    UPDATE headrace_jobs.jobs job
    SET sent_at = NULL, carrier = NULL, losses = losses + 1, last_error = coalesce(error, last_error),
        send_at = CASE WHEN error IS NULL THEN now() END,
        outcome = CASE WHEN error IS NOT NULL THEN 'failed' END,
        finished_at = CASE WHEN error IS NOT NULL THEN now() END,
        lease = CASE WHEN error IS NULL THEN lease END,
        lease_until = CASE WHEN error IS NULL THEN lease_until END
    FROM (
        SELECT id, CASE WHEN lease_until IS NOT NULL AND crashes > 0 THEN %(poison)s
            WHEN losses >= %(resends)s THEN %(vanishing)s END AS error
        FROM headrace_jobs.jobs
        WHERE queue = %(queue)s AND priority = %(priority)s
            AND sent_at < %(horizon)s AND (lease_until IS NULL OR lease_until < %(at)s)
            AND sent_at < now() - %(patience)s * 2 ^ least(losses, %(resends)s)
        ORDER BY sent_at LIMIT %(rows)s FOR NO KEY UPDATE SKIP LOCKED
    ) lost WHERE job.id = lost.id
    RETURNING error IS NOT NULL"""


@dataclass(frozen=True)
class _Sighting:
    at: datetime
    horizon: datetime | None  # what was sent before this had left the queue by then
    judge_at: float


class LostJobs:
    def __init__(self, config: Config, database: Database, link: Link) -> None:
        self._config = config
        self._database = database
        self._link = link
        self._sightings: dict[tuple[str, int], _Sighting] = {}

    async def sweep(self) -> float:
        """Returns the seconds until it should run again."""
        # An outage voids the sightings: workers could start nothing during it.
        earlier, self._sightings = self._sightings, {}
        sightings = {}
        for queue, priority, now in await self._database.query(_QUEUES):
            if self._config.queue(queue).source == "postgres":
                continue  # its workers claim a job whatever became of its message
            sighting = earlier.get((queue, priority))
            if sighting and time.monotonic() >= sighting.judge_at:
                await self._replace(queue, priority, sighting)
                sighting = None
            sightings[queue, priority] = sighting or await self._look(queue, priority, now)
        self._sightings = sightings
        return self._config.jobs.resend_after / 4

    def _patience(self, queue: str) -> float:
        return self._config.jobs.resend_after + self._config.queue(queue).timeout

    async def _look(self, queue: str, priority: int, now: datetime) -> _Sighting:
        settings = self._config.queue(queue)
        homes = work_queues(queue, settings) + [suspect_queue(queue)] * has_suspect_queue(settings)
        ready = sum([(await count(self._link, home) or (0, 0))[0] for home in homes])
        [(horizon,)] = await self._database.query(
            _HORIZON, queue=queue, priority=priority, at=now, ready=ready
        )
        return _Sighting(now, horizon, time.monotonic() + self._patience(queue))

    async def _replace(self, queue: str, priority: int, sighting: _Sighting) -> None:
        while rows := await self._database.query(
            _REPLACE,
            queue=queue,
            priority=priority,
            at=sighting.at,
            horizon=sighting.horizon,
            patience=timedelta(seconds=self._patience(queue)),
            resends=MAX_RESENDS,
            rows=_ROWS,
            poison=f"Its worker died more than once, and its message is gone. Look in {dead_queue(queue)}.",
            vanishing=f"{MAX_RESENDS + 1} messages left the queue, and no worker recorded a start.",
        ):
            failed = sum(gave_up for (gave_up,) in rows)
            metrics.LOST.labels(queue).inc(len(rows))
            log.warning(
                "%s: the messages of %d jobs are gone. %d are sent again, and %d have failed",
                *(queue, len(rows), len(rows) - failed, failed),
            )
