"""One plain connection to one node. It never reconnects: what is lost stays lost."""

import asyncio
import socket
import ssl
from contextlib import suppress
from typing import TypeVar

import aiormq
from yarl import URL

from headrace.amqp.channel import CALL_TIMEOUT, CLOSE_TIMEOUT, Channel, answer, describe
from headrace.amqp.errors import Closed
from headrace.amqp.reader import Sink
from headrace.amqp.transport import Socket
from headrace.core.errors import BrokerError

C = TypeVar("C", bound=Channel)

_FRAME_MAX = 131_072  # if the broker sets no limit


class Connection:
    def __init__(self, url: URL, tls: ssl.SSLContext | None, purpose: str) -> None:
        self.address = f"{url.host}:{url.port}"
        self.closed: asyncio.Future[Closed] = asyncio.get_running_loop().create_future()
        self._channels: dict[int, Channel] = {}
        self._sinks: dict[int, Sink] = {0: self}
        self._socket = Socket(self._sinks, lambda reason: self._mark_closed(Closed(reason)), tls)
        self._inner = aiormq.Connection(
            url,
            transport_factory=self._socket,
            client_properties={"product": "Headrace", "connection_name": f"{socket.gethostname()} {purpose}"},
        )

    @property
    def is_open(self) -> bool:
        return not self.closed.done()

    async def open(self, timeout: float) -> None:
        try:
            await answer(self._inner.connect(), self.closed, timeout)
        except BaseException:
            self._socket.abort()
            raise
        self._socket.stream.handshaken = True
        self._inner.closing.add_done_callback(self._on_inner_closed)

    async def channel(self, kind: type[C]) -> C:
        inner = await answer(self._inner.channel(publisher_confirms=kind.confirms), self.closed, CALL_TIMEOUT)
        if not self.is_open:
            raise self.closed.result().again()
        channel = kind(inner, self._socket, self._inner.connection_tune.frame_max or _FRAME_MAX)
        self._sinks[channel.number] = self._channels[channel.number] = channel
        return channel

    async def close(self) -> None:
        """Close the channels first: closing only the connection discards acks that are on their way."""
        try:
            await asyncio.gather(*(channel.close() for channel in self._channels.values() if channel.is_open))
            with suppress(BrokerError):
                await answer(self._inner.close(), self.closed, CLOSE_TIMEOUT)
        finally:
            self._mark_closed(Closed("the connection was closed"))
            self._socket.abort()

    def on_frames(self, method: bytes, properties: bytes, body: bytes) -> None:
        self._mark_closed(Closed.from_frame(method))

    def _on_inner_closed(self, closing: asyncio.Future[object]) -> None:
        error = None if closing.cancelled() else closing.exception()
        self._mark_closed(Closed(describe(error) if isinstance(error, Exception) else "no heartbeats"))
        self._socket.abort()

    def _mark_closed(self, reason: Closed) -> None:
        if self.is_open:
            if self._socket.stream.handshaken and self._inner.is_connection_was_stuck:
                reason = Closed("no heartbeats")
            self.closed.set_result(reason)
            for channel in self._channels.values():
                channel.mark_closed(Closed(f"connection to {self.address} lost: {reason}", reason.code))
