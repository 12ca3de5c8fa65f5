"""What a source must leave to the framework that owns its queue."""

from typing import Protocol

from headrace.amqp.link import Link
from headrace.amqp.receiving import RawMessage


class Conventions(Protocol):
    """An integration gives one for each queue of its framework. Other queues have none."""

    async def declare(self, link: Link) -> None:
        """Declare the queue as the framework's producers do. It is called before each subscription."""

    def identify(self, raw: RawMessage) -> None:
        """Give a message that has just arrived its `message_id` and `type`. It must not raise."""

    async def record_crash(self, raw: RawMessage) -> None:
        """Record that this message has killed a worker, and is about to be dead-lettered for it."""
