"""A worker's side of `headrace pause`."""

import asyncio
import logging

from headrace.amqp.errors import ACCESS_REFUSED, Closed, missing_permission
from headrace.core.errors import HeadraceError
from headrace.core.pauses import Pause, PauseStore
from headrace.engine.scheduler import ON_PURPOSE, Scheduler
from headrace.telemetry import metrics

log = logging.getLogger("headrace")

_REFUSED_SECONDS = 60.0  # each refusal is a line in the broker's log


class PauseWatch:
    """Keeps one scheduler paused for as long as its queue is. While the store is down, nothing changes."""

    def __init__(self, queue: str, store: PauseStore, scheduler: Scheduler) -> None:
        self._queue = queue
        self._store = store
        self._scheduler = scheduler
        self._pause: Pause | None = None
        self._is_current = self._is_refused = False
        metrics.FLEET_PAUSED.labels(queue).set_function(lambda: scheduler.is_paused_on_purpose)

    @property
    def is_standing_by(self) -> bool:
        """Whether the worker is paused on purpose, and would hear of a resume."""
        return self._pause is not None and self._is_current and not self._scheduler.is_stopping

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_REFUSED_SECONDS if self._is_refused else self._store.poll_seconds)
            try:
                await self.look()
            except HeadraceError as error:
                self._is_current = False
                log.debug("%s: cannot see whether it is paused: %s", self._queue, error)

    async def look(self) -> None:
        """Call it once before consuming, so that a new pod takes no message from a paused queue."""
        try:
            pause = await self._store.read()
        except Closed as error:
            if error.code != ACCESS_REFUSED or "access to" not in str(error):
                raise
            if not self._is_refused:
                why = missing_permission(error)
                log.warning("%s: `headrace pause` will not reach this worker: %s", self._queue, why)
            self._is_refused = True
            return
        self._is_current, self._is_refused = True, False
        before, self._pause = self._pause, pause
        if pause != before:
            log.info("%s is %s", self._queue, pause or "resumed", extra={"queue": self._queue})
        if bool(pause) != bool(before):
            self._scheduler.set_paused(ON_PURPOSE, bool(pause))
