"""Noticing that someone has deleted a queue's dead queue or its exchange.

A nack gets no answer, so nothing else would show it. Meanwhile the broker keeps the dead letters in the
work queue, where 32 of them stop it from dead-lettering any more.
"""

import asyncio
import itertools
import logging

from headrace.amqp.channel import Channel
from headrace.amqp.errors import NOT_FOUND, Closed
from headrace.amqp.link import Link
from headrace.config.topology import dead_exchange, dead_queue
from headrace.consumer.copier import Copier
from headrace.core.errors import BrokerError

log = logging.getLogger("headrace")

POLL_SECONDS = 15.0
_POLLS_PER_BINDING = 4  # AMQP cannot ask about a binding, and making one again costs the cluster a write


async def keep_dead_queue(queue: str, link: Link, copier: Copier) -> None:
    """Run until cancelled."""
    exchange, dead = dead_exchange(queue), dead_queue(queue)
    for poll in itertools.count(1):
        await asyncio.sleep(POLL_SECONDS)
        try:
            async with link.borrow(Channel) as channel:
                await channel.find_exchange(exchange)
                await channel.count(dead)
                if poll % _POLLS_PER_BINDING == 0:
                    await channel.bind(exchange, dead, "")
        except BrokerError as error:  # the subscription reports outages
            if isinstance(error, Closed) and error.code == NOT_FOUND:
                log.error("%s: its dead letters have nowhere to go (%s). Declaring that again", queue, error)
                await copier.repair()
