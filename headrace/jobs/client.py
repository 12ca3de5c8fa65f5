"""Enqueueing, reading, retrying and cancelling, all inside the caller's transaction."""

from datetime import UTC, datetime, timedelta
from typing import Final, LiteralString
from uuid import UUID

from headrace.config.fields import check_queue_name
from headrace.core.errors import ConfigError, did_you_mean
from headrace.jobs.job import COLUMNS, STATE, STATES, Job, JobError, State, read_job
from headrace.jobs.operation import Operation, Steps
from headrace.jobs.values import json_text, key_text, new_id, parse_id

CHANNEL: Final = "headrace_jobs"
MAX_LISTED = 10_000
_YEARS = range(1970, 9999)

# The notification goes out at the commit, and not at all after a rollback.
_ENQUEUE: Final = f"""
    INSERT INTO headrace_jobs.jobs (id, queue, key, payload, run_at, send_at)
    SELECT %(id)s::text::uuid, %(queue)s, %(key)s, %(payload)s::text::json, at,
        greatest(at, statement_timestamp())
    FROM coalesce(%(at)s::text::timestamptz, statement_timestamp() + %(delay)s::text::interval) AS at
    ON CONFLICT (queue, key) WHERE key IS NOT NULL DO NOTHING
    RETURNING id::text, pg_notify('{CHANNEL}', '')::text"""
_WITH_KEY: Final = "SELECT id::text FROM headrace_jobs.jobs WHERE queue = %(queue)s AND key = %(key)s"
_GET: Final = f"SELECT {COLUMNS} FROM headrace_jobs.jobs WHERE id = %(id)s::text::uuid"
_RELEASED: Final = """sent_at = NULL, claimed_until = NULL, send_error = NULL, losses = 0,
    carrier = NULL, lease = NULL, lease_until = NULL, crashes = 0"""
_RETRY: Final = f"""
    UPDATE headrace_jobs.jobs
    SET earlier_attempts = CASE WHEN outcome IS NULL THEN earlier_attempts ELSE attempts END,
        outcome = NULL, finished_at = NULL, run_at = statement_timestamp(), send_at = statement_timestamp(),
        {_RELEASED}
    WHERE id = %(id)s::text::uuid AND {STATE} NOT IN ('active', 'completed')
    RETURNING {COLUMNS}, pg_notify('{CHANNEL}', '')::text"""
_CANCEL: Final = f"""
    UPDATE headrace_jobs.jobs
    SET finished_at = CASE WHEN outcome = 'cancelled' THEN finished_at ELSE statement_timestamp() END,
        outcome = 'cancelled', send_at = NULL, {_RELEASED}
    WHERE id = %(id)s::text::uuid AND {STATE} NOT IN ('active', 'completed')
    RETURNING {COLUMNS}, NULL"""


@Operation
def enqueue(
    connection: object,
    queue: str,
    payload: object,
    *,
    run_at: datetime | timedelta | None = None,
    key: str | int | UUID | None = None,
) -> Steps[str]:
    """Add a job, which exists once the connection commits, and return its id.

    `run_at` is a time with a zone, or a wait from now. If the queue has a job with this `key`, in
    any state, nothing is added and that job's id is returned.
    """
    job = {
        "id": str(new_id()),
        "queue": check_queue_name(queue),
        "key": None if key is None else key_text(key, "A job's key"),
        "payload": json_text(payload, "The payload"),
        **_when(run_at),
    }
    while not (rows := (yield _ENQUEUE, job) or (yield _WITH_KEY, job)):
        pass  # the job with this key was pruned between the two
    return str(rows[0][0])


@Operation
def get(connection: object, id: str | UUID) -> Steps[Job | None]:
    """The job, or None if there is no such job or it has been pruned."""
    rows = yield _GET, {"id": parse_id(id)}
    return read_job(rows[0]) if rows else None


@Operation
def list_jobs(
    connection: object,
    *,
    queue: str | None = None,
    state: State | None = None,
    before: str | UUID | None = None,
    limit: int = 100,
) -> Steps[list[Job]]:
    """Jobs, newest first. For the next page, pass the last one's id as `before`."""
    if not 1 <= limit <= MAX_LISTED:
        raise ConfigError(f"limit is from 1 to {MAX_LISTED:,}, not {limit!r}.")
    conditions: list[LiteralString] = ["true"]
    if queue is not None:
        check_queue_name(queue)
        conditions.append("queue = %(queue)s")
    if before is not None:
        if not parse_id(before):
            raise ConfigError(f"before is a job's id, not {before!r:.80}.")
        conditions.append("id < %(before)s::text::uuid")
    if state in ("completed", "failed", "cancelled"):
        conditions.append("outcome = %(state)s")
    elif state in STATES:
        conditions.append(f"(send_at IS NOT NULL OR sent_at IS NOT NULL) AND {STATE} = %(state)s")
    elif state is not None:
        hint = did_you_mean(str(state), STATES) or f" The states are: {', '.join(STATES)}."
        raise ConfigError(f"{state!r:.80} is not a state.{hint}")
    rows = yield (
        f"""SELECT {COLUMNS} FROM headrace_jobs.jobs WHERE {" AND ".join(conditions)}
        ORDER BY jobs.id DESC LIMIT %(limit)s""",
        {"queue": queue, "state": state, "before": parse_id(before), "limit": limit},
    )
    return [read_job(row) for row in rows]


@Operation
def retry(connection: object, id: str | UUID) -> Steps[Job]:
    """Run a job now. A failed or cancelled one gets all its retries again.

    Raises `JobError` if it is active, completed or unknown.
    """
    return (yield from _change(id, _RETRY, "retried"))


@Operation
def cancel(connection: object, id: str | UUID) -> Steps[Job]:
    """Keep a job from running. Raises `JobError` if it is active, completed or unknown."""
    return (yield from _change(id, _CANCEL, "cancelled"))


def unknown(id: object) -> JobError:
    return JobError(f"There is no job {str(id)!r:.80}. A finished job is pruned after jobs.keep.")


def _change(id: str | UUID, statement: LiteralString, done: str) -> Steps[Job]:
    which = {"id": parse_id(id)}
    while not (rows := (yield statement, which)):
        if not (rows := (yield _GET, which)):
            raise unknown(id)
        if (state := read_job(rows[0]).state) == "active":
            raise JobError(f"Job {id} is active, so it cannot be {done}. Wait for this attempt to end.")
        if state == "completed":
            raise JobError(f"Job {id} is completed, so it cannot be {done}.")
    return read_job(rows[0][:-1])


def _when(run_at: datetime | timedelta | None) -> dict[str, str | None]:
    if run_at is None:
        return {"at": None, "delay": "0"}
    if isinstance(run_at, timedelta):
        if datetime.now(UTC).year + run_at.days // 365 in _YEARS:
            # Days are calendar days to PostgreSQL, so they would stretch at a clock change.
            return {"at": None, "delay": f"{run_at.total_seconds():f} seconds"}
    elif not isinstance(run_at, datetime):
        raise ConfigError(f"run_at is a datetime or a timedelta, not {run_at!r:.80}.")
    elif run_at.utcoffset() is None:
        raise ConfigError(f"The time to run, {run_at}, has no time zone. Add one, such as UTC.")
    elif run_at.year in _YEARS:
        return {"at": run_at.astimezone(UTC).isoformat(), "delay": None}
    raise ConfigError(f"The time to run, {run_at}, is not between the years 1970 and 9998.")
