"""A function written once as a series of statements, and run on any connection, plain or async."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Concatenate, Generic, LiteralString, ParamSpec, Protocol, TypeVar, overload

from headrace.core.errors import ConfigError
from headrace.jobs.connections import AsyncDriver, Driver, Parameters, Row, async_driver, driver, sqlstate

P = ParamSpec("P")
T = TypeVar("T")

NOT_MIGRATED = "The database has no tables for jobs. Run: headrace jobs migrate"
_OUTDATED = "The tables for jobs are from an earlier release. Run: headrace jobs migrate"
_ADVICE = {"42P01": NOT_MIGRATED, "3F000": NOT_MIGRATED, "42703": _OUTDATED}  # no table, schema or column


@dataclass(frozen=True)
class Sleep:
    """A step that waits."""

    seconds: float


class IsTransactional:
    """A step that is sent False if each statement would commit by itself."""


Steps = Generator[tuple[LiteralString, Parameters] | Sleep | IsTransactional, Any, T]


class _Awaited(Protocol):
    """What the async connections of psycopg, SQLAlchemy and asyncpg have in common."""

    @property
    def close(self) -> Callable[[], Awaitable[object]]: ...


class Operation(Generic[P, T]):
    """Decorates a generator that yields a statement with its parameters, and is sent the rows.

    The result takes a connection first, and is awaited if that connection is async.
    """

    def __init__(self, steps: Callable[Concatenate[object, P], Steps[T]]) -> None:
        self._steps = steps
        update_wrapper(self, steps)
        self.__signature__ = inspect.signature(steps).replace(return_annotation=inspect.Signature.empty)

    @overload
    def __call__(
        self, connection: _Awaited, /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def __call__(self, connection: object, /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def __call__(self, connection: object, /, *args: P.args, **kwargs: P.kwargs) -> object:
        steps = self._steps(connection, *args, **kwargs)
        if awaited := async_driver(connection):
            return _run_async(awaited, steps)
        return _run(driver(connection), steps)


def _run(connection: Driver, steps: Steps[T]) -> Any:
    answer: object = None
    with _explained():
        try:
            while True:
                match steps.send(answer):
                    case Sleep(seconds):
                        time.sleep(seconds)
                    case IsTransactional():
                        answer = connection.is_transactional()
                    case (statement, parameters):
                        answer = _decoded(connection.fetch(statement, parameters))
        except StopIteration as end:
            return end.value


async def _run_async(connection: AsyncDriver, steps: Steps[T]) -> Any:
    answer: object = None
    with _explained():
        try:
            while True:
                match steps.send(answer):
                    case Sleep(seconds):
                        await asyncio.sleep(seconds)
                    case IsTransactional():
                        answer = await connection.is_transactional()
                    case (statement, parameters):
                        answer = _decoded(await connection.fetch(statement, parameters))
        except StopIteration as end:
            return end.value


def _decoded(rows: list[Row]) -> list[Row]:
    """From an SQL_ASCII database, psycopg gives text as bytes."""
    return [tuple(value.decode() if isinstance(value, bytes) else value for value in row) for row in rows]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if advice := _ADVICE.get(sqlstate(error) or ""):
            raise ConfigError(advice) from None
        raise
