"""Sending requests and receiving their replies, by RabbitMQ's direct reply-to.

It needs no reply queue, so a caller that vanishes leaves nothing behind. In exchange, a request must go out
on the channel that takes its reply, and the reply is lost with that channel.
"""

import asyncio
from typing import Any

from headrace.amqp import reader
from headrace.amqp.confirming import ConfirmingChannel
from headrace.amqp.errors import Closed
from headrace.amqp.receiving import RawMessage
from headrace.amqp.sender import Sender

REPLY_TO = "amq.rabbitmq.reply-to"


class RequestingChannel(ConfirmingChannel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._awaited: dict[str | None, asyncio.Future[RawMessage | Closed]] = {}

    async def listen(self) -> None:
        unused: Any = lambda _: None  # noqa: E731  Deliveries are lifted out before aiormq sees them.
        await self._call(lambda: self._inner.basic_consume(REPLY_TO, unused, no_ack=True))

    def expect(self, correlation_id: str) -> asyncio.Future[RawMessage | Closed]:
        """The first reply with this id, or why none can come. Cancel it to stop waiting."""
        reply = self._awaited[correlation_id] = self._loop.create_future()
        reply.add_done_callback(lambda _: self._awaited.pop(correlation_id, None))
        return reply

    def on_frames(self, method: bytes, properties: bytes, body: bytes) -> None:
        if method.startswith(reader.DELIVER):
            message = RawMessage.detached("", properties, body)
            if (reply := self._awaited.get(message.field("correlation_id"))) and not reply.done():
                reply.set_result(message)
        else:
            super().on_frames(method, properties, body)

    def _on_closed(self, reason: Closed) -> None:
        super()._on_closed(reason)
        for reply in self._awaited.values():
            if not reply.done():
                reply.set_result(reason)


class RequestSender(Sender):
    """A sender whose channel also takes the replies."""

    def expect(self, correlation_id: str) -> asyncio.Future[RawMessage | Closed]:
        """Call it as soon as `send` returns, before anything else is awaited."""
        assert isinstance(self._channel, RequestingChannel)
        return self._channel.expect(correlation_id)

    async def _new_channel(self) -> ConfirmingChannel:
        channel = await self._link.channel(RequestingChannel)
        await channel.listen()
        return channel
