"""The reports of workers that have no broker to send them through. Each worker overwrites one row."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Final
from uuid import UUID, uuid4

from headrace.jobs.database import Database

_WRITE: Final = """
    WITH departed AS (
        DELETE FROM headrace_jobs.reports WHERE writer IN (
            SELECT writer FROM headrace_jobs.reports
            WHERE written_at < now() - interval '1 minute' AND writer <> %(writer)s FOR UPDATE SKIP LOCKED)
    )
    INSERT INTO headrace_jobs.reports VALUES (%(writer)s, %(queue)s, %(report)b, now())
    ON CONFLICT (writer) DO UPDATE SET report = excluded.report, written_at = excluded.written_at"""
_READ: Final = """SELECT writer, written_at, report FROM headrace_jobs.reports
    WHERE queue = %(queue)s AND written_at > now() - %(recent)s"""


class ReportWriter:
    """The `Outlet` of one queue in one worker."""

    def __init__(self, queue: str, database: Database) -> None:
        self._queue = queue
        self._database = database
        self._id = uuid4()

    async def send(self, report: Callable[[], bytes]) -> None:
        await self._database.query(_WRITE, writer=self._id, queue=self._queue, report=report())


class ReportReader:
    """Gives each report of one queue's workers once, beginning with those of the last `recent` seconds."""

    def __init__(self, queue: str, database: Database, recent: float) -> None:
        self._recent = timedelta(seconds=recent)
        self._queue = queue
        self._database = database
        self._seen: set[tuple[UUID, datetime]] = set()

    async def read(self) -> list[bytes]:
        rows = await self._database.query(_READ, queue=self._queue, recent=self._recent)
        seen, self._seen = self._seen, {(writer, at) for writer, at, _ in rows}
        return [report for writer, at, report in rows if (writer, at) not in seen]
