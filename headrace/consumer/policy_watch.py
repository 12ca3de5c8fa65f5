"""Watching for policies that can lose a worker's messages."""

import asyncio
import logging
from collections.abc import Callable

from headrace.amqp.policies import governing
from headrace.config import Config
from headrace.config.policies import hazards
from headrace.config.topology import work_queues
from headrace.core.errors import BrokerError
from headrace.core.tasks import Background
from headrace.telemetry import metrics

log = logging.getLogger("headrace")

POLL_SECONDS = 30.0


class PolicyWatch:
    """Reads the policies for all of a worker's queues at once, at the start and then now and again.

    It logs each hazard once, and keeps a metric up for as long as one can lose messages.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._listeners: dict[str, Callable[[int | None], object]] = {}
        self._told: set[str] = set()
        self._is_blind = False
        self._task: asyncio.Task[None] | None = None

    def add(
        self, queue: str, on_delivery_limit: Callable[[int | None], object], background: Background
    ) -> None:
        """Watch a work queue and all that come with it. The first call starts the watch."""
        self._listeners[queue] = on_delivery_limit
        self._task = self._task or background.start("Watching the policies", self._run)

    async def _run(self) -> None:
        while True:
            try:
                await self._check()
                self._is_blind = False
            except BrokerError as error:
                if not self._is_blind:
                    log.warning("Cannot see whether the broker's settings can lose messages: %s", error)
                self._is_blind = True
            await asyncio.sleep(POLL_SECONDS)

    async def _check(self) -> None:
        told, found = set(), await governing(self._config, list(self._listeners))
        for queue, group in found.items():
            own = work_queues(queue, self._config.queue(queue))
            self._listeners[queue](next((each.delivery_limit for each in group if each.name in own), None))
            current = hazards(group)
            metrics.UNSAFE_POLICIES.labels(queue).set(sum(hazard.loses for hazard in current))
            for hazard in current:
                told.add(text := str(hazard))
                if text not in self._told:
                    log.log(
                        logging.ERROR if hazard.loses else logging.WARNING, "%s", text, extra={"queue": queue}
                    )
        if self._told and not told:
            log.info("No policy endangers this worker's queues any more")
        self._told = told
