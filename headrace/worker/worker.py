"""`Worker`: the handlers of one application."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from headrace.config import Config
from headrace.config.fields import check_queue_name
from headrace.core.errors import ConfigError
from headrace.engine.handler import Handler
from headrace.worker.application import Application, Lifespan

F = TypeVar("F", bound=Callable[..., Any])


class Worker:
    """`lifespan` opens what the handlers use before the first message, and closes it after the last.

    It is an async generator function or returns an async context manager, and may take the worker.
    """

    def __init__(self, *, lifespan: Lifespan | None = None) -> None:
        self._application = Application(self, lifespan)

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
            self._application.add(queue, Handler(function, kinds))
            return function

        return register

    async def run(self, config: Config | None = None, *, queues: Iterable[str] = ()) -> None:
        """Consume `queues`, or all that have a handler, until cancelled.

        Cancelling drains first; cancelling again stops at once. Signals and logging are the caller's.
        """
        from headrace.worker.runtime import Runtime

        await Runtime(self._application, config or Config.load(), queues).run()


def application_of(worker: Worker) -> Application:
    """What the worker has registered. It is a function so that it is no part of the public class."""
    return worker._application  # noqa: SLF001
