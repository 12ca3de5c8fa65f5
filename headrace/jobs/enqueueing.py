"""Adding jobs, inside the caller's transaction."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Final
from uuid import UUID

from pydantic_core import to_json

from headrace.config.fields import check_queue_name
from headrace.core.errors import ConfigError
from headrace.core.units import format_size
from headrace.jobs.job import unknown
from headrace.jobs.new_job import Key, KeyUntil, NewJob, row_of
from headrace.jobs.notices import CHANNEL
from headrace.jobs.operation import Operation, Steps

MAX_JOBS = 100_000
MAX_BYTES = 200_000_000
_FEW_LINKS = 200

# The lock keeps a parent from being pruned, and does not keep it from running.
_PARENTS: Final = """SELECT id::text, outcome = 'completed' FROM headrace_jobs.jobs
    WHERE id = ANY (string_to_array(%(ids)s, ',')::uuid[]) FOR KEY SHARE"""
# In the order of their keys, so that two calls with the same keys cannot deadlock.
_INSERT: Final = """
    WITH asked AS (
        SELECT *, coalesce(at, statement_timestamp() + delay, statement_timestamp()) AS run_at,
            CASE WHEN parents_left > 0 THEN 'parents' WHEN concurrency_key IS NOT NULL THEN 'time' END AS hold
        FROM json_to_recordset(%(jobs)s::text::json) AS _ (
            id uuid, key text, frees_key boolean, payload text, headers text, priority smallint,
            at timestamptz, delay interval, parents uuid[], parents_left integer,
            concurrency_key text, concurrency_limit integer)
    ), added AS (
        INSERT INTO headrace_jobs.jobs (id, queue, key, frees_key, payload, headers, priority, run_at,
            send_at, hold, parents_left, concurrency_key, concurrency_limit)
        SELECT id, %(queue)s, key, frees_key IS TRUE, payload::json, headers::json, priority, run_at,
            CASE WHEN hold IS NULL THEN greatest(run_at, statement_timestamp()) END,
            hold, parents_left, concurrency_key, concurrency_limit
        FROM asked ORDER BY key COLLATE "C", id
        ON CONFLICT (queue, key) WHERE key IS NOT NULL DO NOTHING
        RETURNING id, queue, hold
    )"""
_LINK: Final = """, linked AS (
        INSERT INTO headrace_jobs.dependencies (child, position, parent)
        SELECT id, position, parent FROM asked, unnest(parents) WITH ORDINALITY AS _ (parent, position)
        WHERE id IN (SELECT id FROM added)
    )"""
# Equal notifications go out as one, at the commit, and not at all after a rollback.
_NOTIFY: Final = f"""
    SELECT id::text, pg_notify('{CHANNEL}', CASE WHEN hold IS NULL THEN queue ELSE '' END)::text FROM added"""
_HOLDERS: Final = """
    SELECT key, id::text, frees_key AND outcome IS NOT NULL FROM headrace_jobs.jobs
    WHERE queue = %(queue)s AND key = ANY (ARRAY(SELECT json_array_elements_text(%(keys)s::text::json)))"""
_FREE_KEYS: Final = """
    UPDATE headrace_jobs.jobs SET key = NULL WHERE id = ANY (ARRAY(
        SELECT id FROM headrace_jobs.jobs
        WHERE id = ANY (string_to_array(%(ids)s, ',')::uuid[]) AND outcome IS NOT NULL
        ORDER BY id FOR NO KEY UPDATE))
    RETURNING true"""


@Operation
def enqueue(
    connection: object,
    queue: str,
    payload: object,
    *,
    run_at: datetime | timedelta | None = None,
    key: Key | None = None,
    key_until: KeyUntil = "pruned",
    priority: int = 0,
    headers: Mapping[str, object] | None = None,
    after: Iterable[str | UUID] = (),
    concurrency_key: Key | None = None,
    concurrency_limit: int = 1,
) -> Steps[str]:
    """Add a job, which exists once the connection commits, and return its id.

    `run_at` is a time with a zone, or a wait from now. If the queue has a job with this `key`, nothing is
    added and that job's id is returned; a job keeps its key until it is pruned, or has ended. A higher
    `priority` starts first. The job waits until every job in `after` has completed, and while
    `concurrency_limit` jobs of the queue with its `concurrency_key` are running.
    """
    job = NewJob(
        payload,
        run_at=run_at,
        key=key,
        key_until=key_until,
        priority=priority,
        headers=headers,
        after=after,
        concurrency_key=concurrency_key,
        concurrency_limit=concurrency_limit,
    )
    [id] = yield from _store(check_queue_name(queue), [row_of(job)])
    return id


@Operation
def enqueue_many(connection: object, queue: str, payloads: Iterable[object]) -> Steps[list[str]]:
    """Add a job for each payload in one statement, and return their ids in the same order.

    To give a job the options of `enqueue`, wrap its payload in a `NewJob`.
    """
    check_queue_name(queue)
    if isinstance(payloads, str | bytes | Mapping) or not isinstance(payloads, Iterable):
        raise ConfigError(f"enqueue_many takes a list of payloads, not {payloads!r:.80}.")
    rows: list[dict[str, Any]] = []
    size = 0
    for number, each in enumerate(payloads):
        try:
            rows.append(row := row_of(each if isinstance(each, NewJob) else NewJob(each)))
        except ConfigError as error:
            raise ConfigError(f"payloads[{number}]: {error}") from None
        size += len(row["payload"]) + len(row["headers"] or "") + 40 * len(row["parents"])
        if len(rows) > MAX_JOBS or size > MAX_BYTES:
            raise ConfigError(
                f"One call takes at most {MAX_JOBS:,} jobs and {format_size(MAX_BYTES)}. "
                "Make several calls in one transaction."
            )
    return (yield from _store(queue, rows))


def _store(queue: str, rows: list[dict[str, Any]]) -> Steps[list[str]]:
    """Returns the id of each row, or of the job that has its key."""
    if links := sum(len(row["parents"]) for row in rows):
        yield from _count_parents_left(rows)
    if links > _FEW_LINKS:
        # PostgreSQL checks each link by a cached plan. One from when the table was small scans it each time.
        yield "DISCARD PLANS", {}
    statement = _INSERT + (_LINK if links else "") + _NOTIFY
    ids = {row["id"]: row["id"] for row in rows}
    while rows:  # again for a key whose holder has ended, or was pruned between two statements
        added = {id for id, _ in (yield statement, {"queue": queue, "jobs": to_json(rows).decode()})}
        if not (rows := [row for row in rows if row["id"] not in added]):
            break
        found = yield _HOLDERS, {"queue": queue, "keys": to_json([row["key"] for row in rows]).decode()}
        if ended := [id for _, id, has_ended in found if has_ended]:
            yield _FREE_KEYS, {"ids": ",".join(ended)}
        holders = {key: id for key, id, has_ended in found if not has_ended}
        ids |= {row["id"]: holders[row["key"]] for row in rows if row["key"] in holders}
        rows = [row for row in rows if row["key"] not in holders]
    return list(ids.values())


def _count_parents_left(rows: list[dict[str, Any]]) -> Steps[None]:
    """Sets each row's `parents_left`: the position of its last parent that has not completed."""
    parents = dict.fromkeys(parent for row in rows for parent in row["parents"])
    is_completed = dict((yield _PARENTS, {"ids": ",".join(parents)}))
    for parent in parents:
        if parent not in is_completed:
            raise unknown(parent)
    for row in rows:
        if row["parents"]:
            left = (n for n, parent in enumerate(row["parents"], 1) if not is_completed[parent])
            row["parents_left"] = max(left, default=0)
