"""Sending parked events through the rules again."""

import asyncio

from headrace.amqp import frames
from headrace.amqp.declare import count
from headrace.amqp.link import Link
from headrace.amqp.moving import move
from headrace.amqp.receiving import RawMessage, ReceivingChannel
from headrace.amqp.sender import Sender
from headrace.bus.copies import fresh_copy
from headrace.config import Config
from headrace.config.bus import unmatched_queue
from headrace.core.errors import ConfigError, HeadraceError, PublishError
from headrace.core.message import Message

_BATCH = 50
_CONFIRM_SECONDS = 30.0


async def redrive(config: Config, limit: int | None = None) -> int:
    """Move the events that are parked now to the intake, each acked only after its copy is confirmed.

    Those that still match nothing are parked again behind the others, and are not taken twice.
    """
    parked, route = unmatched_queue(config.bus.queue), frames.route("", config.bus.queue)
    async with Link(config.broker, "redrive copies") as out, Link(config.broker, "redrive") as link:
        if (counts := await count(link, parked)) is None:
            raise ConfigError(f"There is no queue {parked!r}: no router has run here. Check bus.queue.")
        wanted, moved = min(counts[0], limit or counts[0]), 0
        sender = Sender(out, window=_BATCH, timeout=_CONFIRM_SECONDS)

        async def send_back(delivery: RawMessage) -> None:
            await move(delivery, sender, route, fresh_copy(Message(delivery)))

        async with link.borrow(ReceivingChannel) as channel:
            error = None
            while not error and (batch := await _take(channel, parked, min(_BATCH, wanted - moved))):
                errors = await asyncio.gather(*map(send_back, batch), return_exceptions=True)
                moved += errors.count(None)
                error = next(filter(None, errors), None)
            await channel.let_acks_land(parked)
    if isinstance(error, PublishError):
        raise HeadraceError(f"{error} {moved:,} events were sent; the rest are still parked.")
    if error:
        raise error
    return moved


async def _take(channel: ReceivingChannel, queue: str, most: int) -> list[RawMessage]:
    batch: list[RawMessage] = []
    while len(batch) < most and (delivery := await channel.get(queue)):
        batch.append(delivery)
    return batch
