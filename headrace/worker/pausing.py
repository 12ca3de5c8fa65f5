"""A worker's side of `headrace pause`."""

import asyncio
import logging

from headrace.amqp.errors import ACCESS_REFUSED, Closed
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
            await self.look()

    async def look(self) -> None:
        """Call it once before consuming, so that a new pod takes no message from a paused queue."""
        try:
            pause = await self._store.read()
        except HeadraceError as error:
            # A refused login has the same code, and the source reports that, like any other outage.
            is_refused = (
                isinstance(error, Closed) and error.code == ACCESS_REFUSED and "access to" in str(error)
            )
            if is_refused and not self._is_refused:
                log.warning("%s: `headrace pause` will not reach this worker: %s", self._queue, error)
            self._is_current, self._is_refused = False, is_refused
            return
        self._is_current, self._is_refused = True, False
        before, self._pause = self._pause, pause
        if pause != before:
            log.info("%s is %s", self._queue, pause or "resumed", extra={"queue": self._queue})
        if bool(pause) != bool(before):
            self._scheduler.set_paused(ON_PURPOSE, bool(pause))
