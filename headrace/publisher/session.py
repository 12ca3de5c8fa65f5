"""A publisher's connection on one event loop."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any
from weakref import WeakSet

from headrace.amqp import delays, frames, table
from headrace.amqp.declare import declare
from headrace.amqp.endpoints import first_address
from headrace.amqp.errors import Closed
from headrace.amqp.link import Link
from headrace.amqp.requesting import REPLY_TO, RequestSender
from headrace.amqp.sender import Sender
from headrace.config import Config
from headrace.config.topology import topology
from headrace.core import headers as names
from headrace.core.bodies import decode_body
from headrace.core.errors import ConfigError, PublishError, PublishUnknown, RequestFailed, RequestTimeout
from headrace.core.units import format_duration
from headrace.publisher.confirm import Confirm
from headrace.publisher.outgoing import Outgoing, new_id
from headrace.publisher.routes import Routes

_LINGERING_TURNS = 50


class Session:
    """It connects when the first message needs it, and again after every loss, until it is closed."""

    def __init__(self, config: Config, window: int, timeout: float) -> None:
        self._config = config
        self._link = Link(config.broker, "publisher")
        self._sender = Sender(self._link, window=window, timeout=timeout)
        self._requests = RequestSender(self._link, window=window, timeout=timeout)
        self._routes = Routes(self._link, self._sender, timeout)
        self._partitions = {name: settings.partitions for name, settings in config.queues.items()}
        self._correlation_ids: set[str] = set()
        self._failed: WeakSet[Confirm] = WeakSet()
        self._closed = asyncio.Event()
        self._lingering = asyncio.create_task(_linger(self._closed), context=Context())
        self._trace = _tracer(config) if config.tracing.enabled else None

    async def open(self) -> None:
        await self._sender.open()

    async def close(self, *, flush: bool = True) -> None:
        try:
            if flush:
                await self._routes.flush()
                await self._sender.flush()
                await asyncio.sleep(0)  # those who await a failure get it first
                for confirm in list(self._failed):
                    confirm.log_if_unseen()
        finally:
            self._closed.set()
            await self._link.close()

    async def declare(self, queue: str) -> None:
        await declare(self._link, topology(queue, self._config.queue(queue)))

    async def send(self, outgoing: Outgoing) -> Confirm:
        """Wait until the message is on its way, or has failed. The future has the outcome."""
        return await self._send(outgoing, self._sender)

    async def request(self, outgoing: Outgoing, timeout: float) -> Any:
        """Send the message and return the decoded reply."""
        correlation_id = outgoing.properties.text("correlation_id") or new_id()
        if correlation_id in self._correlation_ids:
            raise ConfigError(f"Another request with correlation_id {correlation_id!r} awaits its reply.")
        outgoing.properties.fields |= {
            "correlation_id": table.short_string(correlation_id),
            "reply_to": table.short_string(REPLY_TO),
        }
        self._correlation_ids.add(correlation_id)
        why = None
        try:
            async with asyncio.timeout(timeout):
                confirm = await self._send(outgoing, self._requests)
                why = "Is a worker running, and does its handler have reply=True?"
                return await self._reply_to(correlation_id, confirm)
        except TimeoutError:
            why = why or f"The request could not be sent. {self._requests.obstacle}"
            raise RequestTimeout(
                f"No reply from {outgoing.queue!r} within {format_duration(timeout)}. {why}"
            ) from None
        finally:
            self._correlation_ids.remove(correlation_id)

    async def _reply_to(self, correlation_id: str, confirm: Confirm) -> Any:
        if confirm.done():
            confirm.result()
        expected = self._requests.expect(correlation_id)
        try:
            await confirm
            reply = await expected
        finally:
            expected.cancel()
        if isinstance(reply, Closed):
            raise PublishUnknown(f"The request was stored, but its reply can no longer arrive: {reply}.")
        if (reason := reply.header(names.REASON)) is not None:
            raise RequestFailed(str(reason), str(reply.header(names.ERROR) or ""))
        return decode_body(reply.body, reply.field("content_type"))

    async def _send(self, outgoing: Outgoing, sender: Sender) -> Confirm:
        confirm = Confirm(outgoing, self._failed)
        route = outgoing.route
        try:
            if self._trace:
                self._trace(outgoing, confirm)
            if count := self._partitions.get(outgoing.queue):
                await self._routes.check_partitions(outgoing.queue, count)
            if outgoing.delay:
                route = await self._delayed_route(outgoing)
            elif outgoing.exchange and await self._routes.sent_alone(outgoing, confirm):
                return confirm
            await sender.send(route, outgoing.properties.encode(), outgoing.body, confirm)
        except PublishError as error:
            confirm.set_exception(error)
        except BaseException:
            confirm.cancel()
            raise
        return confirm

    async def _delayed_route(self, outgoing: Outgoing) -> bytes:
        due = time.monotonic() + outgoing.delay
        lane = delays.lane_for(int.from_bytes(outgoing.properties.fields.get("priority", b"")))
        await self._routes.prepare_delay(outgoing.exchange, outgoing.routing_key, outgoing.delay, lane)
        to = delays.destination(outgoing.exchange, outgoing.routing_key)
        exchange, headers = delays.route(min(due - time.monotonic(), outgoing.delay), lane, to)
        outgoing.add_headers(headers)
        return frames.route(exchange, outgoing.routing_key)


async def _linger(closed: asyncio.Event) -> None:
    """Keep a loop turning for a moment if it ends while the session is open.

    `asyncio.run` cancels every task and waits for those alone. aiormq answers by starting more, and
    asyncio would log each of them as destroyed.
    """
    try:
        await closed.wait()
    except asyncio.CancelledError:
        for _ in range(_LINGERING_TURNS):
            await asyncio.sleep(0)
        raise


def _tracer(config: Config) -> Callable[[Outgoing, Confirm], None]:
    from headrace.telemetry.tracing import trace_publish

    server = first_address(config.broker)

    def trace(outgoing: Outgoing, confirm: Confirm) -> None:
        headers, confirm.end_span = trace_publish(outgoing.exchange, outgoing.message, server)
        outgoing.add_headers(headers)

    return trace
