"""A job as its readers see it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, Literal, get_args

from pydantic_core import from_json

from headrace.core.errors import HeadraceError
from headrace.jobs.connections import Row

State = Literal["waiting", "delayed", "active", "completed", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)

# Not now(), which stands still for the length of a caller's transaction.
STATE: Final = """coalesce(outcome, CASE WHEN lease_until > statement_timestamp() THEN 'active'
    WHEN run_at > statement_timestamp() THEN 'delayed' ELSE 'waiting' END)"""
# Times come as JSON, because Django may take the zone off one.
COLUMNS: Final = f"""payload::text, result::text, id::text, queue, key, {STATE},
    attempts + ({STATE} = 'active')::int, coalesce(send_error, last_error),
    to_json(ARRAY[created_at, run_at, started_at, finished_at])::text"""


class JobError(HeadraceError):
    """There is no such job, or its state does not allow what was asked."""


@dataclass(frozen=True)
class Job:
    """`attempts` includes the one that is running. `result` is what the handler returned."""

    id: str
    queue: str
    key: str | None
    state: State
    attempts: int
    last_error: str | None
    created_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    payload: Any
    result: Any


def read_job(row: Row) -> Job:
    """From a row of `COLUMNS`."""
    payload, result, *fields, times = row
    moments: list[Any] = [each and datetime.fromisoformat(each) for each in from_json(times)]
    return Job(*[*fields, *moments, from_json(payload), from_json(result or "null")])
