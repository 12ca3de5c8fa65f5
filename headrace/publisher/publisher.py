"""`Publisher`: persistent, mandatory, confirmed messages."""

import asyncio
import os
from collections.abc import Mapping
from functools import cache
from typing import Self

from headrace.amqp import frames
from headrace.amqp.declare import declare
from headrace.amqp.link import Link
from headrace.amqp.properties import Properties
from headrace.amqp.sender import Sender
from headrace.config import Config
from headrace.config.bus import MAX_TYPE_BYTES, is_event_type
from headrace.config.topology import topology
from headrace.core import headers as names
from headrace.core.bodies import encode_body
from headrace.core.errors import ConfigError, PublishRefused, PublishReturned
from headrace.core.timing import now_ms
from headrace.telemetry import metrics

# A handler may pass on the headers that it received; a new message must not inherit these.
_NOT_INHERITED = {
    *names.HISTORY,
    *names.BROKERS,
    names.ROUTING_KEY,
    "CC",
    "BCC",
    names.USER_ID,
    names.EXPIRATION,
}


class Publisher:
    """Use it as `async with Publisher() as publisher`. It reconnects by itself, and never resends.

    At most `window` messages are unconfirmed. A message waits at most `timeout` seconds to be
    sent, and as long again for its confirm.
    """

    def __init__(self, config: Config | None = None, *, window: int = 256, timeout: float = 30.0) -> None:
        if window < 1 or not timeout > 0:
            raise ConfigError(f"window and timeout must be more than 0, not {window!r} and {timeout!r}.")
        self._config = config or Config.load()
        self._link = Link(self._config.broker, "publisher")
        self._sender = Sender(self._link, window=window, timeout=timeout)
        self._is_open = False
        self._trace = None
        if self._config.tracing.enabled:
            from headrace.telemetry.tracing import trace_publish

            self._trace = trace_publish

    async def __aenter__(self) -> Self:
        await self._link.__aenter__()
        try:
            await self._sender.open()
        except BaseException:
            await self._link.close()
            raise
        self._is_open = True
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_open = False
        try:
            if kind is None or issubclass(kind, Exception):
                await self._sender.flush()
        finally:
            await self._link.close()

    async def declare(self, queue: str) -> None:
        """Create the queue and its companions as a worker with this config would."""
        await declare(self._link, topology(queue, self._config.queue(queue)))

    async def publish(
        self, queue: str, body: object, *, id: str | None = None, headers: Mapping[str, object] | None = None
    ) -> str:
        """Store one message, and return its id. The body is bytes, text, or anything that can be JSON.

        Raises `PublishRefused` or `PublishReturned` if it was not stored, `PublishUnknown` if it may be.
        """
        id = _id(id)
        await (await self.send(queue, body, id=id, headers=headers))
        return id

    async def send(
        self, queue: str, body: object, *, id: str | None = None, headers: Mapping[str, object] | None = None
    ) -> asyncio.Future[None]:
        """Like `publish`, but waits only for room in the window. Await the future for the outcome."""
        return await self._send(queue, body, id, headers)

    async def publish_event(
        self, type: str, body: object, *, id: str | None = None, headers: Mapping[str, object] | None = None
    ) -> str:
        """Like `publish`, for an event with a dotted `type`. The bus's rules choose where it goes."""
        if not is_event_type(type):
            raise ConfigError(f"An event's type is text of 1 to {MAX_TYPE_BYTES} bytes, not {type!r:.80}.")
        id = _id(id)
        await (await self._send(self._config.bus.queue, body, id, headers, type))
        return id

    async def _send(
        self, queue: str, body: object, id: str | None, headers: Mapping[str, object] | None, type: str = ""
    ) -> asyncio.Future[None]:
        if not self._is_open:
            raise RuntimeError("Use the publisher inside `async with Publisher() as publisher`.")
        data, content_type = encode_body(body)
        id = _id(id)
        own = (
            {name: value for name, value in headers.items() if name not in _NOT_INHERITED} if headers else {}
        )
        own[names.ENQUEUED_AT] = now_ms()
        if type:
            own[names.ROUTING_KEY] = type
        end_span = self._trace(queue, id, own) if self._trace else None
        properties = Properties.persistent(own, message_id=id, content_type=content_type).encode()
        target = _target(queue)
        confirm = await self._sender.send(target.route, properties, data)
        target.published.inc()
        confirm.add_done_callback(target.count)
        if end_span:
            confirm.add_done_callback(end_span)
        return confirm


class _Target:
    def __init__(self, queue: str) -> None:
        self.route = frames.route("", queue)
        self.published = metrics.PUBLISHED.labels(queue)
        self._results = {result: metrics.PUBLISH_RESULTS.labels(queue, result) for result in metrics.RESULTS}

    def count(self, confirm: asyncio.Future[None]) -> None:
        if confirm.cancelled():
            result = "unknown"
        elif (error := confirm.exception()) is None:
            result = "confirmed"
        elif isinstance(error, PublishRefused):
            result = "refused"
        else:
            result = "returned" if isinstance(error, PublishReturned) else "unknown"
        self._results[result].inc()


_target = cache(_Target)


def _id(given: object) -> str:
    return os.urandom(16).hex() if given in (None, "") else str(given)
