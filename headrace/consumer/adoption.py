"""Checks on a queue that someone else owns."""

import logging

from headrace.amqp import management
from headrace.amqp.declare import count
from headrace.amqp.link import Link
from headrace.config import Config
from headrace.core.errors import BrokerError, ConfigError

log = logging.getLogger("headrace")

_REMEDY = 'Give it one by policy, or set dead_letter = "copy"'


async def check_adopted(queue: str, config: Config, link: Link) -> None:
    if await count(link, queue) is None:
        raise ConfigError(f"Queue {queue!r} does not exist, and declare = false leaves it to its owner.")
    if config.queue(queue).dead_letter == "copy":
        return
    try:
        details = await management.get(config.broker, "queues", config.broker.vhost, queue)
    except BrokerError as error:
        log.warning(
            "%s: cannot see whether this adopted queue has a dead-letter exchange (DLX): %s. "
            "If it has none, a failed message is deleted. %s",
            *(queue, error, _REMEDY),
        )
        return
    policy = details.get("effective_policy_definition") or {}
    if "x-dead-letter-exchange" not in details.get("arguments", {}) and "dead-letter-exchange" not in policy:
        log.warning(
            "%s: this adopted queue has no dead-letter exchange (DLX), so a failed message is deleted. %s",
            *(queue, _REMEDY),
        )
