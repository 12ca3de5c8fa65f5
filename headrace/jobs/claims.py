"""The statements with which a worker takes jobs straight from the table.

A claim is a lease, like the one that a job's message leads to. It leaves the relay's columns alone and
ignores them, which is why a queue's source can change either way while it has jobs.
"""

import math
from datetime import timedelta
from typing import Final, NamedTuple
from uuid import UUID

from headrace.jobs.database import Database

MOST_AT_ONCE = 1000

# What a job's crashes in a row mean. One is an ordinary event, such as a lost node. After two, a worker
# runs one such job at a time; after three, with nothing beside it; and after two of those it has failed.
SUSPECT: Final = 2
ALONE: Final = 3
POISON: Final = 5

_RELEASED: Final = "queue = %(queue)s AND outcome IS NULL AND hold IS NULL"
_IS_NOT_PAUSED: Final = """NOT EXISTS (
    SELECT FROM headrace_jobs.pauses WHERE queue = %(queue)s AND coalesce(ends_at > now(), true))"""
_IS_FREE: Final = "NOT is_cancelling AND (lease_until IS NULL OR %(takes_over)s AND lease_until <= now())"
_CRASHES: Final = "crashes + (lease_until IS NOT NULL)::int"

# Hops down the index from one priority in use to the next, so that no job for later is read on the way.
_PRIORITIES: Final = f"""RECURSIVE priorities (level) AS (
        SELECT max(priority) FROM headrace_jobs.jobs WHERE {_RELEASED}
        UNION ALL
        SELECT (SELECT max(priority) FROM headrace_jobs.jobs WHERE {_RELEASED} AND priority < level)
        FROM priorities WHERE level > 0
    )"""

# No message has ticket 0, so one that is left over from the broker is acked while we have the job.
_LEASE: Final = """lease = gen_random_uuid(), lease_until = now() + %(lease)s, carrier = 0,
    started_at = now(), progress = NULL, send_error = NULL, losses = 0"""
_CLAIMED: Final = """id, lease, payload::text, headers::text, priority, extract(epoch FROM run_at)::float8,
    attempts - earlier_attempts + 1, parents_left IS NOT NULL"""

CLAIM: Final = f"""
    WITH {_PRIORITIES}
    UPDATE headrace_jobs.jobs SET {_LEASE}, crashes = {_CRASHES}
    WHERE id = ANY (ARRAY(
        SELECT id FROM priorities, LATERAL (
            SELECT id FROM headrace_jobs.jobs
            WHERE {_RELEASED} AND priority = level AND run_at <= now() AND {_IS_FREE}
                AND {_CRASHES} < {SUSPECT}
            ORDER BY run_at, id LIMIT %(rows)s FOR NO KEY UPDATE SKIP LOCKED) _
        WHERE {_IS_NOT_PAUSED} LIMIT %(rows)s))
    RETURNING {_CLAIMED}, crashes"""
_NEXT_DUE: Final = f"""
    WITH {_PRIORITIES}
    SELECT extract(epoch FROM min((
        SELECT min(run_at) FROM headrace_jobs.jobs
        WHERE {_RELEASED} AND priority = level AND run_at > now() - %(since)s AND lease_until IS NULL
    )) - now())::float8
    FROM priorities"""

# The queue and the hold are disguised, so that only the small index of crashed jobs can serve this.
_SUSPECTS: Final = f"""SELECT id FROM headrace_jobs.jobs
    WHERE crashes > 0 AND queue || '' = %(queue)s AND outcome IS NULL
        AND coalesce(hold, '') = '' AND run_at <= now() AND {_IS_FREE}"""
# A job that is to run alone gets its last crash counted only as it starts, by `_BEGIN_ALONE`. So another
# job's crash while it waits for the worker to empty is not held against it.
_CLAIM_SUSPECT: Final = f"""
    UPDATE headrace_jobs.jobs SET {_LEASE}, crashes = {_CRASHES} - ({_CRASHES} >= {ALONE})::int
    FROM (
        SELECT id AS chosen, {_CRASHES} AS counted FROM headrace_jobs.jobs
        WHERE id = ANY (ARRAY({_SUSPECTS} AND {_CRASHES} >= {SUSPECT} AND {_IS_NOT_PAUSED}
            LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED))) _
    WHERE id = chosen
    RETURNING {_CLAIMED}, counted"""
_BEGIN_ALONE: Final = """
    UPDATE headrace_jobs.jobs SET crashes = %(crashes)s WHERE id = ANY (ARRAY(
        SELECT id FROM headrace_jobs.jobs WHERE id = %(id)s AND lease = %(token)s
        FOR NO KEY UPDATE SKIP LOCKED))
    RETURNING true"""


class Claimed(NamedTuple):
    """A job that this worker now holds. `crashes` counts the workers in a row that were lost with it."""

    id: UUID
    lease: UUID
    payload: str
    headers: str | None
    priority: int
    due_at: float
    attempt: int
    has_parents: bool
    crashes: int


class Claims:
    """Takes one queue's jobs. With `takes_over`, those include jobs whose lease has run out.

    Every method tries once. If its answer is lost, what it claimed waits for the lease to run out.
    """

    def __init__(self, queue: str, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._constants = {"queue": queue, "lease": timedelta(seconds=lease_seconds)}

    async def take(self, most: int, *, takes_over: bool) -> list[Claimed]:
        """The first jobs that are due, in the order in which they should start."""
        rows = await self._database.by_index(CLAIM, rows=most, takes_over=takes_over, **self._constants)
        return sorted(map(Claimed._make, rows), key=lambda job: (-job.priority, job.due_at, job.id))

    async def take_suspect(self) -> Claimed | None:
        rows = await self._database.by_index(_CLAIM_SUSPECT, takes_over=True, **self._constants)
        return Claimed(*rows[0]) if rows else None

    async def begin_alone(self, job: Claimed) -> None:
        await self._database.by_index(_BEGIN_ALONE, id=job.id, token=job.lease, crashes=job.crashes)

    async def next_due(self, since: float) -> float:
        """The seconds until the next job falls due; below 0 if one did in the last `since` seconds."""
        [(seconds,)] = await self._database.by_index(
            _NEXT_DUE, since=timedelta(seconds=since), **self._constants
        )
        return math.inf if seconds is None else float(seconds)
