"""Deleting what has been kept long enough, in batches that hold no lock for long."""

from datetime import timedelta
from typing import Final

from headrace.config.jobs import JobsConfig
from headrace.jobs.database import Database

_LOCK: Final = int.from_bytes(b"hrpruner")
_ROWS = 5000
_LONGEST_PAUSE = 60.0

# A job stays while a child of it may still run: the child needs its result, or needs it to be retried.
# One process prunes at a time, since two could deadlock on the links between their batches.
_JOBS: Final = f"""
    WITH old AS MATERIALIZED (
        SELECT id FROM headrace_jobs.jobs
        WHERE outcome = %(outcome)s AND finished_at < now() - %(keep)s AND NOT has_place AND (
            SELECT true FROM headrace_jobs.dependencies
            WHERE parent = jobs.id AND 'completed' IS DISTINCT FROM (
                SELECT outcome FROM headrace_jobs.jobs other WHERE other.id = child) LIMIT 1) IS NULL
            AND (SELECT pg_try_advisory_xact_lock({_LOCK}))
        ORDER BY finished_at LIMIT %(rows)s FOR UPDATE SKIP LOCKED
    ), unlinked AS (
        DELETE FROM headrace_jobs.dependencies WHERE parent = ANY (ARRAY(SELECT id FROM old))
            AND 'completed' = (SELECT outcome FROM headrace_jobs.jobs other WHERE other.id = child)
    )
    DELETE FROM headrace_jobs.jobs WHERE id = ANY (ARRAY(SELECT id FROM old)) RETURNING true"""
_EFFECTS: Final = """
    DELETE FROM headrace_jobs.effects WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM headrace_jobs.effects WHERE recorded_at < now() - %(keep)s
        ORDER BY recorded_at LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
    RETURNING true"""


async def prune(database: Database, settings: JobsConfig) -> float:
    """One batch of each kind. Returns the seconds until it should run again."""
    kinds = (
        (_JOBS, "completed", settings.keep),
        (_JOBS, "cancelled", settings.keep),
        (_JOBS, "failed", settings.keep_failed),
        (_EFFECTS, None, settings.keep_effects),
    )
    pause = _LONGEST_PAUSE
    for statement, outcome, keep in kinds:
        deleted = await database.query(statement, outcome=outcome, keep=timedelta(seconds=keep), rows=_ROWS)
        pause = min(pause, 0.1 if len(deleted) == _ROWS else max(1, keep / 2))
    return pause
