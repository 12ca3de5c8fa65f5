"""Declaring a topology, and saying plainly why the broker would not."""

import re

from headrace.amqp.channel import Channel
from headrace.amqp.errors import ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED, Closed, missing_permission
from headrace.amqp.link import Link
from headrace.amqp.partitions import count_mismatch
from headrace.config.topology import Arguments, Topology, released_forms
from headrace.core.errors import BrokerError, ConfigError

_DIFFERENCE = re.compile(r"inequivalent arg '(.+?)' for .*: received (.+?) but current is (.+)")
_SETTINGS = {"x-max-length": "max_length", "x-single-active-consumer": "single_active_consumer"}


class TopologyRefused(BrokerError, ConfigError):
    """The config asks for something that this broker will not declare."""


async def declare(link: Link, topology: Topology) -> None:
    """Create what is missing. Nothing is ever deleted or changed."""
    if topology.partitioned and (mismatch := await count_mismatch(link, *topology.partitioned)):
        raise TopologyRefused(mismatch)
    subject = ""
    channel = await link.channel(Channel)
    try:
        for exchange in topology.fanouts:
            subject = f"exchange {exchange!r}"
            await channel.declare_exchange(exchange, "fanout")
        for queue, arguments in topology.queues:
            subject = f"queue {queue!r}"
            *newer, oldest = released_forms(arguments)
            for form in newer:
                if await _has_form(channel, queue, form):
                    break
                channel = await link.channel(Channel)
            else:
                await channel.declare_queue(queue, oldest)
        for exchange, queue, routing_key in topology.bindings:
            subject = f"the binding from exchange {exchange!r} to queue {queue!r}"
            await channel.bind(exchange, queue, routing_key)
    except Closed as error:
        if refusal := explain_refusal(subject, error):
            raise TopologyRefused(refusal) from None
        raise
    finally:
        await channel.close()


def explain_refusal(subject: str, error: Closed) -> str | None:
    """Why the broker would not declare `subject`, or None if trying again may help."""
    if difference := _DIFFERENCE.search(str(error)):
        return _explain(subject, *difference.groups())
    if error.code == ACCESS_REFUSED:
        return f"Cannot declare {subject}: {missing_permission(error)}"
    # A queue whose node is down is also "not found", and comes back by itself.
    if error.code == PRECONDITION_FAILED or (error.code == NOT_FOUND and "no exchange" in str(error)):
        return f"Cannot declare {subject}: {error}."
    return None


async def _has_form(channel: Channel, queue: str, arguments: Arguments) -> bool:
    """False, with the channel closed, if the queue exists with other arguments."""
    try:
        await channel.declare_queue(queue, arguments)
    except Closed as error:
        if not _DIFFERENCE.search(str(error)):
            raise
        return False
    return True


async def count(link: Link, queue: str) -> tuple[int, int] | None:
    """A queue's ready messages and consumers, or None if there is no such queue."""
    async with link.borrow(Channel) as channel:
        try:
            return await channel.count(queue)
        except Closed as error:
            if error.code != NOT_FOUND or "no queue" not in str(error):  # as when its node is down
                raise
            return None


def _explain(subject: str, argument: str, wanted: str, current: str) -> str:
    wanted, current = (re.sub(r"^the value | of type '\w+'$", "", value) for value in (wanted, current))
    match_it = f"set {_SETTINGS[argument]} to match it, " if argument in _SETTINGS else ""
    return (
        f"The {subject} exists with {argument} = {current}, but this config gives {wanted}. Nothing was "
        f"changed: arguments are fixed at creation. Either {match_it}adopt the queue with declare = false, "
        "or drain it and move to a new name."
    )
