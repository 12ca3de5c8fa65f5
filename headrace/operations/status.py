"""Where a queue's messages are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.amqp import management
from headrace.amqp.declare import count
from headrace.amqp.link import Link
from headrace.config import Config, topology
from headrace.config.bus import held_queue, unmatched_queue
from headrace.core.errors import BrokerError, ConfigError


@dataclass(frozen=True)
class Status:
    """`active` is None without the management API, and lags the other counts by a few seconds."""

    queue: str
    exists: bool
    waiting: int
    active: int | None
    delayed: int
    suspect: int
    dead: int
    consumers: int


async def statuses(config: Config, queues: Sequence[str]) -> tuple[list[Status], list[str]]:
    """The named queues, or else the config's, or else all that have a dead queue. And warnings."""
    warnings = []
    async with Link(config.broker, "status") as link:
        try:
            listed = await management.get(config.broker, "queues", config.broker.vhost)
        except BrokerError as error:
            listed = []
            warnings.append(f"Active counts are unknown: {error}.")
        known = {details["name"]: details for details in listed}
        names = (
            queues or _configured(config) or [name for name in known if topology.dead_queue(name) in known]
        )
        found = [await _status(link, config, name, known) for name in names]
        if not found and warnings:
            await count(link, "headrace")  # an unreachable broker is the more useful thing to report
            raise ConfigError("Name a queue: the config has none, and the management API cannot list them.")
    for name in names:
        for source in (name, *_delay_queues(config, name, known)):
            if stuck := known.get(source, {}).get("messages_dlx"):
                warnings.append(
                    f"{source}: {stuck:,} are waiting to move on to a queue that may be full or missing."
                )
    return found, warnings


def _configured(config: Config) -> list[str]:
    bus = config.bus
    of_bus = [bus.queue, unmatched_queue(bus.queue), *map(held_queue, bus.targets)] if bus.rules else []
    return list(dict.fromkeys([*config.queues, *of_bus]))


async def _status(link: Link, config: Config, queue: str, known: dict[str, Any]) -> Status:
    async def waiting(name: str) -> int:
        return (await count(link, name) or (0, 0))[0]

    delayed = sum([await waiting(name) for name in _delay_queues(config, queue, known)])
    counts = await count(link, queue)
    ready, consumers = counts or (0, 0)
    suspects = topology.suspect_queue(queue)
    active = sum(known.get(name, {}).get("messages_unacknowledged", 0) for name in (queue, suspects))
    suspect, dead = await waiting(suspects), await waiting(topology.dead_queue(queue))
    return Status(queue, bool(counts), ready, active if known else None, delayed, suspect, dead, consumers)


def _delay_queues(config: Config, queue: str, known: dict[str, Any]) -> set[str]:
    """Those of this config, and any that an earlier one left."""
    left = {
        name
        for name, details in known.items()
        if name.startswith(f"{queue}.retry.") and _returns_to(details, queue)
    }
    return left | topology.delay_queues(queue, config.queue(queue)).keys()


def _returns_to(details: dict[str, Any], queue: str) -> bool:
    return bool(details.get("arguments", {}).get("x-dead-letter-routing-key") == queue)
