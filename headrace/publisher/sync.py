"""`SyncPublisher`: the same publishing, from code that is not async."""

import asyncio
import atexit
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, Self, Unpack

from headrace.config import Config
from headrace.publisher import background
from headrace.publisher.confirm import Confirm
from headrace.publisher.outgoing import (
    Duration,
    EventOptions,
    Headers,
    Options,
    Outgoing,
    seconds,
    to_bus,
    to_exchange,
    to_queue,
)
from headrace.publisher.sessions import Sessions, wait_for_closing

_everyone: weakref.WeakSet[Sessions] = weakref.WeakSet()


class SyncPublisher:
    """Publishes from synchronous code, with the methods, errors and bounds of `Publisher`.

    Make one at import and share it. Each process connects on its first publish, from a background thread
    that keeps the heartbeats going, and waits for its unconfirmed messages when it exits.
    """

    def __init__(self, config: Config | None = None, *, window: int = 256, timeout: Duration = 30.0) -> None:
        self._sessions = Sessions(config, window, timeout)
        self._config = self._sessions.config
        _everyone.add(self._sessions)

    def __enter__(self) -> Self:
        self._sessions.is_closed = False
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for the outcome of every message sent so far, and disconnect."""

        async def close() -> None:
            self._sessions.is_closed = True
            await self._sessions.disconnect()

        if background.is_running():
            background.run(close())
        self._sessions.is_closed = True

    def declare(self, queue: str) -> None:
        """Create the queue and its companions as a worker with this config would."""

        async def declare() -> None:
            await self._sessions.current().declare(queue)

        background.run(declare())

    def publish(
        self,
        queue: str,
        body: object,
        *,
        id: str | None = None,
        headers: Headers = None,
        **options: Unpack[Options],
    ) -> str:
        """Store one message, and return its id. The body is bytes, text, or anything that can be JSON.

        Raises `PublishRefused` or `PublishReturned` if it was not stored, `PublishUnknown` if it may be.
        """
        return self._store(to_queue(self._config, queue, body, id, headers, options))

    def send(
        self,
        queue: str,
        body: object,
        *,
        id: str | None = None,
        headers: Headers = None,
        **options: Unpack[Options],
    ) -> Future[None]:
        """Like `publish`, but waits only for room in the window. The future's `result()` is the outcome."""
        outgoing = to_queue(self._config, queue, body, id, headers, options)
        _flush_when_a_child_process_ends(os.getpid())

        async def send(finish: Callable[[Confirm], object]) -> None:
            (await self._sessions.current().send(outgoing)).add_done_callback(finish)

        outcome = _Outcome()
        background.run(send(background.in_this_thread(outcome.follow)))
        return outcome

    def publish_to(
        self,
        exchange: str,
        routing_key: str,
        body: object,
        *,
        id: str | None = None,
        headers: Headers = None,
        **options: Unpack[Options],
    ) -> str:
        """Like `publish`, through an exchange. Raises `PublishReturned` if it routes to no queue."""
        return self._store(to_exchange(exchange, routing_key, body, id, headers, options))

    def publish_event(
        self,
        type: str,
        body: object,
        *,
        id: str | None = None,
        headers: Headers = None,
        **options: Unpack[EventOptions],
    ) -> str:
        """Like `publish`, for an event with a dotted `type`. The bus's rules choose where it goes."""
        return self._store(to_bus(self._config, type, body, id, headers, options))

    def request(
        self,
        queue: str,
        body: object,
        *,
        timeout: Duration | None = None,
        id: str | None = None,
        headers: Headers = None,
        **options: Unpack[Options],
    ) -> Any:
        """Publish, and return the reply. `timeout` covers both, and defaults to the publisher's.

        Raises `RequestFailed` if the handler failed for good, and `RequestTimeout` if no reply came.
        """
        limit = self._sessions.timeout if timeout is None else seconds("timeout", timeout)
        outgoing = to_queue(self._config, queue, body, id, headers, options)

        async def request() -> Any:
            return await self._sessions.current().request(outgoing, limit)

        return background.run(request())

    def _store(self, outgoing: Outgoing) -> str:
        async def store() -> None:
            await (await self._sessions.current().send(outgoing))

        background.run(store())
        return outgoing.id


class _Outcome(Future[None]):
    """The future that `send` returns. Asking it for the outcome counts as a look at its confirm."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # a message cannot be called back

    def follow(self, confirm: Confirm) -> None:
        self._confirm = confirm
        if confirm.error:
            self.set_exception(confirm.error)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        super().exception(timeout)
        return self._confirm.exception()


def config_of(publisher: SyncPublisher) -> Config:
    """It is a function so that it is no part of the publisher's public methods."""
    return publisher._config  # noqa: SLF001


@atexit.register
def _flush_everyone() -> None:
    """Registered at import, it runs after the application's own exit functions, which may publish."""

    async def flush() -> None:
        await asyncio.gather(*(sessions.disconnect() for sessions in list(_everyone)), wait_for_closing())

    if background.is_running():
        background.run(flush())


@cache
def _flush_when_a_child_process_ends(_pid: int) -> None:
    """A child of `multiprocessing` skips `atexit`, and runs its own finalizers instead."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _flush_everyone, exitpriority=0)
