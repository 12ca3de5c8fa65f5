"""`Worker`: the handlers of one application."""

import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.config import Config
from headrace.config.fields import check_queue_name
from headrace.core.errors import ConfigError, did_you_mean
from headrace.engine.handler import Handler

if TYPE_CHECKING:
    from headrace.worker.runtime import Runtime

log = logging.getLogger("headrace")

F = TypeVar("F", bound=Callable[..., Any])


class Worker:
    """`lifespan` opens what the handlers use before the first message, and closes it after the last.

    It is an async generator function or returns an async context manager, and may take the worker.
    """

    def __init__(
        self,
        *,
        lifespan: Callable[..., AbstractAsyncContextManager[object] | AsyncIterator[object]] | None = None,
    ) -> None:
        self._lifespan: Any = (
            asynccontextmanager(lifespan) if inspect.isasyncgenfunction(lifespan) else lifespan
        )
        self._handlers: dict[str, Handler] = {}

    def handler(
        self, queue: str, *, permanent: type[BaseException] | Iterable[type[BaseException]] = ()
    ) -> Callable[[F], F]:
        """Make a function the handler of `queue`. An exception of a `permanent` type is not retried."""
        if not isinstance(queue, str):
            raise ConfigError('A handler needs its queue\'s name: @worker.handler("orders").')
        check_queue_name(queue)
        kinds = (permanent,) if isinstance(permanent, type) else tuple(permanent)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ConfigError(f"permanent takes exception classes, not {permanent!r}.")

        def register(function: F) -> F:
            if queue in self._handlers:
                raise ConfigError(f"Queue {queue!r} already has the handler {self._handlers[queue].name}.")
            self._handlers[queue] = Handler(function, kinds)
            return function

        return register

    async def run(self, config: Config | None = None, *, queues: Iterable[str] = ()) -> None:
        """Consume `queues`, or all that have a handler, until cancelled.

        Cancelling drains first; cancelling again stops at once. Signals and logging are the caller's.
        """
        await self._runtime(config or Config.load(), queues).run()

    def _runtime(self, config: Config, queues: Iterable[str]) -> "Runtime":
        from headrace.worker.runtime import Runtime

        if not self._handlers:
            raise ConfigError('The worker has no handler. Add one with @worker.handler("orders").')
        handlers = {queue: self._handler_of(queue) for queue in queues} or self._handlers
        unused = config.queues.keys() - self._handlers.keys()
        for queue in handlers.keys() - config.queues.keys():
            if hint := did_you_mean(queue, unused):
                log.warning("%s has no table in the config, so it runs with the defaults.%s", queue, hint)
        return Runtime(handlers, self._open_lifespan, config)

    def _handler_of(self, queue: str) -> Handler:
        if queue not in self._handlers:
            known = did_you_mean(queue, self._handlers) or f" It handles: {', '.join(self._handlers)}."
            raise ConfigError(f"The worker has no handler for queue {queue!r}.{known}")
        return self._handlers[queue]

    def _open_lifespan(self) -> AbstractAsyncContextManager[object]:
        if self._lifespan is None:
            return nullcontext()
        opened = self._lifespan(self) if inspect.signature(self._lifespan).parameters else self._lifespan()
        if not isinstance(opened, AbstractAsyncContextManager):
            raise ConfigError(
                "lifespan must be an `async def` that yields once, or give an async context manager."
            )
        return opened
