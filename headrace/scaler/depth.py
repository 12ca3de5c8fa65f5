"""Reading how many messages wait in a queue. The management API's counts are too old for the rule."""

from typing import NamedTuple, Protocol

from headrace.amqp.channel import Channel
from headrace.amqp.errors import NOT_FOUND, Closed
from headrace.amqp.link import Link
from headrace.core.errors import BrokerError


class Depth(NamedTuple):
    waiting: int
    workers: int  # that are subscribed, whether or not they report


class NoSuchQueue(BrokerError):
    """The source answered, and does not have the queue now."""


class DepthReader(Protocol):
    async def read(self) -> Depth:
        """Raises a `HeadraceError` if the depth is not known."""


class RabbitDepth:
    """A passive declare, on a channel that is kept."""

    def __init__(self, queue: str, link: Link) -> None:
        self._queue = queue
        self._link = link
        self._channel: Channel | None = None

    async def read(self) -> Depth:
        if self._channel is None or not self._channel.is_open:
            self._channel = await self._link.channel(Channel)
        try:
            return Depth(*await self._channel.count(self._queue))
        except Closed as error:
            if error.code == NOT_FOUND:  # so is a queue whose node is down, which must not read as empty
                raise NoSuchQueue(f"{error}. If it is new, run `headrace declare`") from None
            raise
