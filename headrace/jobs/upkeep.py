"""What keeps the table of jobs going, besides running them. Any number of processes can share it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from prometheus_client import REGISTRY

from headrace.config import Config
from headrace.core.errors import BrokerError, ConfigError
from headrace.core.timing import Backoff
from headrace.jobs.database import Database, DatabaseError
from headrace.jobs.metrics import Census
from headrace.jobs.notices import Listener
from headrace.jobs.pruning import prune
from headrace.jobs.review import Reviewer
from headrace.jobs.schedules import Schedules
from headrace.jobs.values import json_text
from headrace.telemetry.outage import Outage

Step = Callable[[], Awaitable[float]]  # returns the seconds until it should run again

_CHORE_SECONDS = 300


class Upkeep:
    """Listening, releasing held jobs, the schedules, pruning and counting, as steps to `repeat`.

    `database` is for the reviews. Listening has a connection of its own, and the steps that can be slow, or
    can wait for a frozen process's lock, share another.
    `on_notice` is given the payload of each notification, and an empty one whenever jobs may have been
    released.
    """

    def __init__(
        self, config: Config, database: Database, on_notice: Callable[[str], object], *, is_relay: bool
    ) -> None:
        for name, schedule in config.jobs.schedules.items():
            json_text(schedule.payload, f"The payload of schedule {name!r}")
        self.reviewer = Reviewer(config.jobs, database, partial(on_notice, ""))
        self.chores = Database(config.jobs, f"{database.purpose} chores", timeout=_CHORE_SECONDS)
        self._listener = Database(config.jobs, f"{database.purpose} listener")
        self._census = Census(config, self.chores, is_relay=is_relay)
        self._config = config
        self._on_notice = on_notice

    def open(self, stack: AsyncExitStack) -> list[Step]:
        """The steps. `stack` closes what they use."""
        settings, census = self._config.jobs, self._census
        stack.push_async_callback(self.chores.close)
        stack.push_async_callback(self._listener.close)
        REGISTRY.register(census)
        stack.callback(REGISTRY.unregister, census)
        return [
            Listener(settings, self._listener, self._hear).listen,
            self.reviewer.run,
            Schedules(settings.schedules, self.chores).tick,
            partial(prune, self.chores, settings),
            census.refresh,
        ]

    def _hear(self, payload: str) -> None:
        if not payload:
            self.reviewer.wake()
        self._on_notice(payload)


async def repeat(step: Step, outage: Outage) -> None:
    """Run `step` until cancelled, and wait out every outage."""
    backoff = Backoff(longest=2)
    while True:
        try:
            pause = await step()
        except (DatabaseError, BrokerError) as error:
            outage.begin(step, str(error), needs_a_person=isinstance(error, ConfigError))
            await backoff.sleep()
        else:
            outage.end(step)
            backoff.reset()
            await asyncio.sleep(pause)
