"""The notifications that wake workers and relays. Each only saves the wait for the next poll.

The payload is the name of a queue that has a new job, `CANCELLING`, or else empty, which asks for a
review of the held jobs and a look at every queue.
"""

import logging
from collections.abc import Callable
from typing import Final

from headrace.config.jobs import JobsConfig
from headrace.jobs.database import Database

log = logging.getLogger("headrace")

CHANNEL: Final = "headrace_jobs"
CANCELLING: Final = "!cancel"  # no queue can have this name

_CHECK_SECONDS = 5.0
_NEVER = 365 * 86_400.0


class Listener:
    """Passes each notification's payload to `on_notice`. It needs a connection of its own."""

    def __init__(self, settings: JobsConfig, database: Database, on_notice: Callable[[str], object]) -> None:
        self._listens = settings.listen
        self._database = database
        self._on_notice = on_notice
        self._failures: int | None = None

    async def listen(self) -> float:
        """Listens for a while. Returns the seconds until it should run again."""
        if self._listens is None:
            self._listens = not await self._is_behind_pooler()
        if not self._listens:
            await self._database.close()
            return _NEVER
        async with self._database.connection() as connection:
            await connection.execute(f"LISTEN {CHANNEL}")  # repeating it proves that the server is there
            if self._failures != self._database.failures:  # a new connection has missed what came before
                self._failures = self._database.failures
                self._on_notice("")
            async for notice in connection.notifies(timeout=_CHECK_SECONDS):
                self._on_notice(notice.payload)
        return 0

    async def _is_behind_pooler(self) -> bool:
        """A pooler greets a client with a made-up process id.

        It would hand the connection that listens to other clients, who would get our notifications.
        """
        async with self._database.connection() as connection:
            [(real,)] = await (await connection.execute("SELECT pg_backend_pid()")).fetchall()
            if real == connection.info.backend_pid:
                return False
        log.info("jobs.url leads through a pooler, so jobs are found by polling. See jobs.listen")
        return True
