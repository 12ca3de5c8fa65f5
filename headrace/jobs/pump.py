"""One queue's due jobs, from the table to the broker: claim, publish, mark.

No lock is held while the broker is awaited. A claim is a lease, so a relay that dies leaves at worst
a second message for a job, which a worker acks without running.
"""

import asyncio
from datetime import timedelta
from typing import Final

from pydantic_core import from_json

from headrace.config import Config
from headrace.core.bodies import Json
from headrace.core.errors import BrokerError, PublishReturned
from headrace.core.job_marks import job_headers
from headrace.core.text import printable
from headrace.core.timing import Backoff
from headrace.jobs import metrics
from headrace.jobs.connections import Row
from headrace.jobs.database import Database, DatabaseError
from headrace.publisher import Publisher
from headrace.telemetry.outage import Outage

BATCH = 256
_BATCH_BYTES = 4_000_000
_MARK_TRIES = 12

_DUE: Final = """SELECT id, priority, send_at, payload_bytes FROM headrace_jobs.jobs
    WHERE queue = %(queue)s AND send_at <= now() AND (claimed_until IS NULL OR claimed_until <= now())
        AND (carrier = 0 AND lease_until > now()) IS NOT TRUE"""
_ORDER: Final = "ORDER BY priority DESC, send_at, id"
CLAIM: Final = f"""
    WITH urgent AS (
        {_DUE} AND priority > 0 ORDER BY priority DESC, send_at LIMIT %(rows)s FOR NO KEY UPDATE SKIP LOCKED
    ), usual AS (
        {_DUE} AND priority = 0 ORDER BY send_at LIMIT %(rows)s FOR NO KEY UPDATE SKIP LOCKED
    ), due AS (
        SELECT * FROM urgent UNION ALL SELECT * FROM usual LIMIT %(rows)s
    ), claimed AS (
        UPDATE headrace_jobs.jobs SET claimed_until = now() + %(lease)s, ticket = ticket + 1
        WHERE id = ANY (ARRAY(
            SELECT id FROM (SELECT id, sum(payload_bytes) OVER ({_ORDER}) AS total FROM due) _
            WHERE total <= %(bytes)s))
        RETURNING id, ticket, payload, headers, priority, send_at
    )
    SELECT id, ticket, payload::text, headers::text, priority FROM claimed {_ORDER}"""

# A row that a worker has started is no longer claimed. The answer is whether any was locked.
_MARK: Final = """
    WITH answered AS (
        SELECT id, ticket, error
        FROM unnest(%(ids)b::uuid[], %(tickets)b::bigint[], %(errors)b::text[]) AS _ (id, ticket, error)
        JOIN headrace_jobs.jobs USING (id, ticket) WHERE claimed_until IS NOT NULL
    ), free AS (
        SELECT id, error FROM answered JOIN headrace_jobs.jobs job USING (id, ticket)
        WHERE claimed_until IS NOT NULL FOR NO KEY UPDATE OF job SKIP LOCKED
    ), marked AS (
        UPDATE headrace_jobs.jobs job
        SET claimed_until = NULL, send_error = error, send_at = CASE WHEN error IS NOT NULL THEN send_at END,
            sent_at = CASE WHEN error IS NULL THEN now() END
        FROM free WHERE job.id = free.id RETURNING job.id
    )
    SELECT (SELECT count(*) FROM marked) < (SELECT count(*) FROM answered)"""


class Pump:
    """Each queue has its own, so one that is full or missing holds up no other."""

    def __init__(self, queue: str, config: Config, database: Database, publisher: Publisher) -> None:
        self.task: asyncio.Task[None] | None = None
        self._queue = queue
        self._config = config
        self._database = database
        self._publisher = publisher
        self._outage = Outage()
        self._rows = BATCH
        self._is_wanted = self._is_stopping = False

    @property
    def is_busy(self) -> bool:
        """Whether it is sending, or has an outage to see to its end. It raises a bug that ended its task."""
        if self.task and self.task.done():
            self.task.result()
        return bool(self.task and not self.task.done()) or self._outage.reason is not None

    def wake(self) -> None:
        self._is_wanted = True
        if self.task is None or self.task.done():
            if self.task:
                self.task.result()  # a bug must not pass in silence
            self.task = asyncio.create_task(self._run())

    def stop(self) -> None:
        """End after the batch in hand."""
        self._is_stopping = True

    async def _run(self) -> None:
        backoff = Backoff(longest=2)
        while self._is_wanted and not self._is_stopping:
            self._is_wanted = False
            try:
                jobs = await self._claim()
                error = await self._relay(jobs) if jobs else None
            except DatabaseError as failure:
                self._outage.begin(self, f"the jobs of {self._queue} wait: {failure}")
                return  # the relay wakes us whenever it can see due jobs
            self._is_wanted |= bool(jobs)
            if error:
                self._rows = 1  # probe with the oldest job alone
                self._outage.begin(self, f"the jobs of {self._queue} wait: {error}")
                await self._repair(error)
                await backoff.sleep()
                continue
            backoff.reset()
            self._rows = min(BATCH, self._rows * 2)
            if self._rows == BATCH or not jobs:
                self._outage.end(self)

    async def _claim(self) -> list[Row]:
        lease = timedelta(seconds=self._config.jobs.lease)
        return await self._database.by_index(
            CLAIM, queue=self._queue, rows=self._rows, bytes=_BATCH_BYTES, lease=lease
        )

    async def _relay(self, jobs: list[Row]) -> BaseException | None:
        """Returns the first error, if the broker did not take them all."""
        confirms = []
        for id, ticket, payload, own, priority in jobs:
            headers = from_json(own or "{}") | job_headers(self._queue, str(id), ticket)
            confirm = await self._publisher.send(
                self._queue, Json(payload.encode()), id=str(id), headers=headers, priority=_amqp(priority)
            )
            confirms.append(confirm)
            if confirm.done():  # it could not be sent, and each of the rest would take as long to say so
                confirms += [confirm] * (len(jobs) - len(confirms))
                break
        await asyncio.wait(confirms)
        errors = [confirm.exception() for confirm in confirms]
        metrics.RELAYED.labels(self._queue).inc(errors.count(None))
        await self._mark(jobs, [printable(str(error)) if error else None for error in errors])
        return next(filter(None, errors), None)

    async def _mark(self, jobs: list[Row], errors: list[str | None]) -> None:
        """Another relay's claim can lock our rows in passing. One that stays locked is left to its lease."""
        ids, tickets = [job[0] for job in jobs], [job[1] for job in jobs]
        backoff = Backoff(0.002, 0.5)
        for _ in range(_MARK_TRIES):
            if await self._database.query(_MARK, ids=ids, tickets=tickets, errors=errors) == [(False,)]:
                return
            await backoff.sleep()

    async def _repair(self, error: BaseException) -> None:
        """A queue's arguments are fixed for good, so it is declared only from a table of its own."""
        if isinstance(error, PublishReturned) and self._queue in self._config.queues:
            try:
                await self._publisher.declare(self._queue)
            except BrokerError as refusal:
                self._outage.begin(self, str(refusal), needs_a_person=True)


def _amqp(priority: int) -> int | None:
    """RabbitMQ takes a message with no priority for a 4, and only what is above that goes before it."""
    return max(priority, 5) if priority else None
