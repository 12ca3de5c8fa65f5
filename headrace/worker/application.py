"""What a `Worker` has registered, for the code that runs it."""

import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from headrace.config import Config
from headrace.core.errors import ConfigError, did_you_mean
from headrace.engine.handler import Handler

log = logging.getLogger("headrace")

Lifespan = Callable[..., AbstractAsyncContextManager[object] | AsyncIterator[object]]


class Application:
    """The handlers and the lifespan of one `Worker`, which is passed to a lifespan that takes an argument.

    It is apart from `Worker` so that none of this is public.
    """

    def __init__(self, worker: object, lifespan: Lifespan | None) -> None:
        self.handlers: dict[str, Handler] = {}
        self.gate: Callable[[], Awaitable[object]] | None = None
        """Awaited between connecting and consuming, so that a rehearsal can keep workers standing by."""
        self._worker = worker
        self._lifespan: Any = (
            asynccontextmanager(lifespan) if inspect.isasyncgenfunction(lifespan) else lifespan
        )

    def add(self, queue: str, handler: Handler) -> None:
        if queue in self.handlers:
            raise ConfigError(f"Queue {queue!r} already has the handler {self.handlers[queue].name}.")
        self.handlers[queue] = handler

    def handler_of(self, queue: str) -> Handler:
        if queue not in self.handlers:
            known = did_you_mean(queue, self.handlers) or f" It handles: {', '.join(self.handlers)}."
            raise ConfigError(f"The worker has no handler for queue {queue!r}.{known}")
        return self.handlers[queue]

    def select(self, queues: Iterable[str], config: Config) -> dict[str, Handler]:
        """The handlers of `queues`, or all. It warns of a name that looks misspelt in the config."""
        if not self.handlers:
            raise ConfigError('The worker has no handler. Add one with @worker.handler("orders").')
        handlers = {queue: self.handler_of(queue) for queue in queues} or self.handlers
        unused = config.queues.keys() - self.handlers.keys()
        for queue in handlers.keys() - config.queues.keys():
            if hint := did_you_mean(queue, unused):
                log.warning("%s has no table in the config, so it runs with the defaults.%s", queue, hint)
        return handlers

    def open_lifespan(self) -> AbstractAsyncContextManager[object]:
        if self._lifespan is None:
            return nullcontext()
        takes_worker = inspect.signature(self._lifespan).parameters
        opened = self._lifespan(self._worker) if takes_worker else self._lifespan()
        if not isinstance(opened, AbstractAsyncContextManager):
            raise ConfigError(
                "lifespan must be an `async def` that yields once, or give an async context manager."
            )
        return opened
