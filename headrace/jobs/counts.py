"""Counting one queue's jobs as they are now, for `headrace status` and the scaler."""

from typing import Final

from headrace.jobs.claims import SUSPECT
from headrace.jobs.database import Database
from headrace.jobs.job import READY, STATE, UNFINISHED

_BY_STATE: Final = f"""
    SELECT CASE WHEN {READY} AND crashes + (lease_until IS NOT NULL)::int >= {SUSPECT} THEN 'suspect'
        ELSE {STATE} END, count(*)
    FROM headrace_jobs.jobs WHERE queue = %(queue)s AND {UNFINISHED} GROUP BY 1
    UNION ALL
    SELECT 'failed', count(*) FROM headrace_jobs.jobs WHERE queue = %(queue)s AND outcome = 'failed'"""
_READY: Final = f"SELECT count(*) FROM headrace_jobs.jobs WHERE queue = %(queue)s AND {READY}"


async def count_by_state(database: Database, queue: str) -> dict[str, int]:
    """The unfinished and the failed. A waiting job that was in several crashes counts as `suspect`."""
    return dict(await database.query(_BY_STATE, queue=queue))


async def count_ready(database: Database, queue: str) -> int:
    [(count,)] = await database.query(_READY, queue=queue)
    return int(count)
