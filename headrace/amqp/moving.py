"""Moving a message to another queue. Retries, redrives and the bus all do it through this function."""

from headrace.amqp.receiving import RawMessage
from headrace.amqp.sender import Sender


async def move(
    message: RawMessage, sender: Sender, route: bytes, properties: bytes, body: bytes | None = None
) -> bool:
    """Publish a copy, wait for the broker to confirm it, and only then ack the original.

    A `PublishError` leaves the original held. False means that the copy is stored but the original
    had gone back to its queue by then, so that there are now two.
    """
    await sender.publish(route, properties, message.body if body is None else body)
    return message.channel.ack(message)
