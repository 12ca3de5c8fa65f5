"""The pause of a queue that has no broker. Claims read the same row, so it holds at once."""

from datetime import timedelta
from typing import Final

from headrace.core.pauses import POLL_SECONDS, Pause
from headrace.jobs.database import Database
from headrace.jobs.notices import CHANNEL

_IN_FORCE: Final = "coalesce(pauses.ends_at > now(), true)"
_READ: Final = f"SELECT paused_at, ends_at FROM headrace_jobs.pauses WHERE queue = %(queue)s AND {_IN_FORCE}"
_SET: Final = f"""
    INSERT INTO headrace_jobs.pauses VALUES (%(queue)s, now(), now() + %(length)s::interval)
    ON CONFLICT (queue) DO UPDATE
    SET ends_at = excluded.ends_at, paused_at = CASE WHEN {_IN_FORCE} THEN pauses.paused_at ELSE now() END
    RETURNING paused_at, ends_at"""
_CLEAR: Final = f"""DELETE FROM headrace_jobs.pauses WHERE queue = %(queue)s
    RETURNING {_IN_FORCE}, pg_notify(%(channel)s, queue)"""


class JobsPause:
    """The `PauseStore` of a queue with `source = "postgres"`."""

    poll_seconds = POLL_SECONDS

    def __init__(self, queue: str, database: Database) -> None:
        self._queue = queue
        self._database = database

    async def read(self) -> Pause | None:
        rows = await self._database.query(_READ, queue=self._queue)
        return Pause(*rows[0]) if rows else None

    async def set(self, seconds: float | None) -> Pause:
        length = None if seconds is None else timedelta(seconds=seconds)
        [row] = await self._database.query(_SET, queue=self._queue, length=length)
        return Pause(*row)

    async def clear(self) -> bool:
        return any(row[0] for row in await self._database.query(_CLEAR, queue=self._queue, channel=CHANNEL))
