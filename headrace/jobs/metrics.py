"""The relay's metrics. The gauges describe the database, so every relay reports the same."""

import time
from collections.abc import Iterable, Iterator
from typing import Final

from prometheus_client import Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from headrace.jobs.connections import Row
from headrace.jobs.database import Database, DatabaseError
from headrace.jobs.job import STATE, STATES

RELAYED = Counter("headrace_jobs_relayed", "Jobs that the broker confirmed.", ["queue"])
LOST = Counter("headrace_jobs_lost", "Jobs whose message vanished before a worker ended them.", ["queue"])

_LEAST_PAUSE = 5.0
_PAUSE_PER_SECOND_SPENT = 50  # counting takes at most 2% of a connection, however many rows there are

_COUNT: Final = f"""
    SELECT queue, outcome, count(*), extract(epoch FROM max(finished_at))::float8, NULL::float8
    FROM headrace_jobs.jobs WHERE outcome IS NOT NULL GROUP BY 1, 2
    UNION ALL
    SELECT queue, {STATE}, count(*), NULL, extract(epoch FROM now() - min(send_at))::float8
    FROM headrace_jobs.jobs WHERE send_at IS NOT NULL OR sent_at IS NOT NULL GROUP BY 1, 2"""


class Census(Collector):
    """Reports nothing while it cannot count, since an old figure would look healthy."""

    def __init__(self, database: Database, queues: Iterable[str]) -> None:
        self._database = database
        self._queues = frozenset(queues)
        self._rows: list[Row] | None = None

    async def refresh(self) -> float:
        """Returns the seconds until it should run again."""
        started = time.monotonic()
        try:
            rows = await self._database.query(_COUNT)
        except DatabaseError:
            self._rows = None
            raise
        self._queues |= {row[0] for row in rows}
        self._rows = rows
        for queue in self._queues:
            RELAYED.labels(queue)
            LOST.labels(queue)
        return max(_LEAST_PAUSE, _PAUSE_PER_SECOND_SPENT * (time.monotonic() - started))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if (rows := self._rows) is None:
            return
        found = {(queue, state): figures for queue, state, *figures in rows}
        nothing = (0, 0, 0)
        jobs = GaugeMetricFamily("headrace_jobs", "Jobs, by state.", labels=["queue", "state"])
        lag = GaugeMetricFamily(
            "headrace_jobs_relay_lag_seconds",
            "The age of the oldest due job that the broker does not have yet.",
            labels=["queue"],
        )
        failed = GaugeMetricFamily(
            "headrace_jobs_last_failure_timestamp_seconds",
            "When the latest of the failed jobs failed; 0 if there is none.",
            labels=["queue"],
        )
        for queue in sorted(self._queues):
            for state in STATES:
                jobs.add_metric([queue, state], found.get((queue, state), nothing)[0])
            failed.add_metric([queue], found.get((queue, "failed"), nothing)[1])
            lag.add_metric([queue], found.get((queue, "waiting"), nothing)[2] or 0)
        yield from (jobs, lag, failed)
