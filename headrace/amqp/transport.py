"""The socket under aiormq, with our frame reader in front of its own."""

import asyncio
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any

from aiormq.connection import TransportFactory
from yarl import URL

from headrace.amqp.frames import HEARTBEAT_FRAME
from headrace.amqp.reader import FrameReader, NotAmqp, Sink

_LIVENESS_INTERVAL = 0.5


class Socket(TransportFactory):
    """One connection's socket. Every write is of whole frames, so ours and aiormq's can interleave."""

    def __init__(
        self, sinks: Mapping[int, Sink], on_lost: Callable[[str], None], tls: ssl.SSLContext | None
    ) -> None:
        self.stream = _Stream(FrameReader(sinks), on_lost)
        self._tls = tls
        self._transport: asyncio.Transport | None = None

    async def create(self, url: URL, **_: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        loop = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(self.stream)
        self._transport, _protocol = await loop.create_connection(
            lambda: protocol, url.host or "", url.port or 0, ssl=self._tls
        )
        return self.stream, asyncio.StreamWriter(self._transport, protocol, self.stream, loop)

    def write(self, frames: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frames)

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()


class _Stream(asyncio.StreamReader):
    def __init__(self, frames: FrameReader, on_lost: Callable[[str], None]) -> None:
        super().__init__()
        self.handshaken = False
        self.heard_at = time.monotonic()
        self._frames = frames
        self._on_lost = on_lost
        self._next_sign_of_life = 0.0

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        self.heard_at = now = time.monotonic()
        try:
            passed = self._frames.feed(data)
        except NotAmqp as error:
            self.set_exception(ConnectionError(f"the peer does not speak AMQP 0-9-1 ({error})"))
            return
        # A busy broker sends no heartbeats, and aiormq does not see the frames that we lift.
        if self.handshaken and now >= self._next_sign_of_life:
            self._next_sign_of_life = now + _LIVENESS_INTERVAL
            passed += HEARTBEAT_FRAME
        super().feed_data(passed)

    def feed_eof(self) -> None:
        self._on_lost("the peer closed the socket")
        super().feed_eof()

    def set_exception(self, exc: Exception) -> None:
        self._on_lost(str(exc) or type(exc).__name__)
        super().set_exception(exc)
