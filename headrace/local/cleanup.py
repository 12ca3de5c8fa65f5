"""Leaving a broker as it was before a demo or a rehearsal."""

from contextlib import suppress

from headrace.amqp.channel import Channel
from headrace.amqp.link import Link
from headrace.amqp.pauses import pause_name
from headrace.amqp.reports import idle_exchange, reports_exchange
from headrace.config.topology import Topology, members_exchange
from headrace.core.errors import BrokerError


async def delete_queues(link: Link, queue: str, declared: Topology) -> None:
    """All that came with `queue`, and its messages. A broker that is gone is no error."""
    with suppress(BrokerError):
        async with link.borrow(Channel) as channel:
            for name, _ in reversed(declared.queues):
                await channel.delete_queue(name)
            await channel.delete_queue(pause := pause_name(queue))
            signals = reports_exchange(queue), idle_exchange(queue), pause, f"{pause}.none"
            for exchange in (*declared.fanouts, *signals, members_exchange(queue)):
                await channel.delete_exchange(exchange)
