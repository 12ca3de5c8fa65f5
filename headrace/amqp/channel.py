"""A channel: aiormq does its calls, and we write its per-message frames."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from aiormq.abc import AbstractChannel

from headrace.amqp.errors import Closed
from headrace.amqp.transport import Socket
from headrace.core.errors import BrokerError
from headrace.core.tasks import abandonable

T = TypeVar("T")

CALL_TIMEOUT = 30.0
CLOSE_TIMEOUT = 2.0


async def answer(call: Coroutine[Any, Any, T], closed: asyncio.Future[Closed], timeout: float) -> T:
    """The result of an aiormq call, or `Closed`. On a dead connection the call alone can block for ever."""
    task = abandonable(call)
    try:
        await asyncio.wait([task, closed], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    except asyncio.CancelledError:
        task.cancel()
        raise
    if task.done() and not task.cancelled() and task.exception() is None:
        return task.result()
    if closed.done():
        raise closed.result().again()
    if task.cancel():
        raise Closed(f"no answer within {timeout:g} s")
    raise Closed("the call was cut off" if task.cancelled() else describe(task.exception()))


def describe(error: BaseException | None) -> str:
    return str(error) or type(error).__name__


class Channel:
    """Once `closed` is set nothing more is written: its number may belong to another channel by then."""

    confirms = False

    def __init__(self, inner: AbstractChannel, socket: Socket, frame_max: int) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[Closed] = self._loop.create_future()
        self.is_open = True
        self.number = inner.number
        self._inner = inner
        self._socket = socket
        self._frame_max = frame_max
        self._outgoing: list[bytes] = []
        self._flush_due = False

    async def declare_queue(self, name: str, arguments: Mapping[str, Any]) -> None:
        await self._call(lambda: self._inner.queue_declare(name, durable=True, arguments=dict(arguments)))

    async def declare_exchange(self, name: str, kind: str) -> None:
        await self._call(lambda: self._inner.exchange_declare(name, exchange_type=kind, durable=True))

    async def bind(self, exchange: str, queue: str, routing_key: str) -> None:
        await self._call(lambda: self._inner.queue_bind(queue, exchange, routing_key))

    async def delete_queue(self, name: str) -> None:
        await self._call(lambda: self._inner.queue_delete(name))

    async def count(self, queue: str) -> tuple[int, int]:
        """A queue's ready messages and consumers. A missing queue closes the channel with NOT_FOUND."""
        reply = await self._call(lambda: self._inner.queue_declare(queue, passive=True))
        return reply.message_count or 0, reply.consumer_count or 0

    async def close(self) -> None:
        """Send what is queued, then close. The broker requeues every delivery that is not settled."""
        self._flush()
        self.mark_closed(Closed("the channel was closed"))
        if not self._inner.is_closed:
            with suppress(BrokerError):
                await answer(self._inner.close(), self._loop.create_future(), CLOSE_TIMEOUT)

    def mark_closed(self, reason: Closed) -> None:
        if self.is_open:
            self.is_open = False
            self.closed.set_result(reason)
            self._on_closed(reason)

    def on_frames(self, method: bytes, properties: bytes, body: bytes) -> None:
        """Subclasses take the methods that they expect first. All that is left is a close."""
        self.mark_closed(Closed.from_frame(method))

    def _on_closed(self, reason: Closed) -> None:
        pass

    async def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await call()

        if not self.is_open:
            raise self.closed.result().again()
        self._flush()
        try:
            return await answer(run(), self.closed, CALL_TIMEOUT)
        except BaseException as error:
            # aiormq closes a channel whose call was cancelled.
            self.mark_closed(error if isinstance(error, Closed) else Closed("a call was cancelled"))
            raise

    def _write(self, frames: bytes) -> None:
        self._outgoing.append(frames)
        self._flush_soon()

    def _flush_soon(self) -> None:
        """One write per turn of the loop: a lone frame waits for nothing, and a burst shares a syscall."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self._outgoing and self.is_open:
            self._socket.write(b"".join(self._outgoing))
        self._outgoing.clear()
