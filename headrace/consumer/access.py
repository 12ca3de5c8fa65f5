"""Naming, at the start, a permission that a worker would otherwise miss only when a message fails."""

import logging

from headrace.amqp.link import Link
from headrace.amqp.probing import lacking
from headrace.config import Config, permissions
from headrace.core.errors import ConfigError

log = logging.getLogger("headrace")


async def check_access(queue: str, config: Config, link: Link) -> None:
    """A permission that declaring needs is named when the declaration is refused."""
    essential = list(permissions.to_work(config, queue))
    for need in await lacking(link, [*essential, *permissions.to_isolate(config, queue)]):
        problem = (
            f"{queue}: the user lacks the {need.access} permission on {need.name!r}, which is needed "
            f"to {need.purpose}. `headrace doctor` lists all that it needs."
        )
        if need in essential:
            raise ConfigError(problem)
        log.error("%s", problem)
