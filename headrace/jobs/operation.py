"""A function written once as a series of statements, and run on a plain or an async connection."""

import inspect
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any, Concatenate, Generic, LiteralString, ParamSpec, TypeVar, overload

from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor, errors
from psycopg.rows import tuple_row

from headrace.core.errors import ConfigError

P = ParamSpec("P")
T = TypeVar("T")

AnyConnection = Connection[Any] | AsyncConnection[Any]
Row = tuple[Any, ...]
Steps = Generator[tuple[LiteralString, Mapping[str, object] | None], list[Row], T]

NOT_MIGRATED = "The database has no tables for jobs. Run: headrace jobs migrate"


class Operation(Generic[P, T]):
    """Decorates a generator that yields a statement with its parameters, and is sent the rows.

    It neither commits nor rolls back, and the connection's own row and cursor factories do not apply.
    """

    def __init__(self, steps: Callable[Concatenate[AnyConnection, P], Steps[T]]) -> None:
        self._steps = steps
        update_wrapper(self, steps)
        self.__signature__ = inspect.signature(steps).replace(return_annotation=inspect.Signature.empty)

    @overload
    def __call__(self, connection: Connection[Any], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    @overload
    def __call__(
        self, connection: AsyncConnection[Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...

    def __call__(self, connection: AnyConnection, /, *args: P.args, **kwargs: P.kwargs) -> object:
        if isinstance(connection, Connection):
            return _run(connection, self._steps(connection, *args, **kwargs))
        if isinstance(connection, AsyncConnection):
            return _run_async(connection, self._steps(connection, *args, **kwargs))
        kind = type(connection)
        raise ConfigError(
            f"The first argument is a psycopg 3 connection, not {kind.__module__}.{kind.__qualname__}."
        )


def _run(connection: Connection[Any], steps: Steps[T]) -> Any:
    with _explained(), Cursor(connection, row_factory=tuple_row) as cursor:
        try:
            statement = next(steps)
            while True:
                cursor.execute(*statement)
                statement = steps.send(_decoded(cursor.fetchall()))
        except StopIteration as end:
            return end.value


async def _run_async(connection: AsyncConnection[Any], steps: Steps[T]) -> Any:
    with _explained():
        async with AsyncCursor(connection, row_factory=tuple_row) as cursor:
            try:
                statement = next(steps)
                while True:
                    await cursor.execute(*statement)
                    statement = steps.send(_decoded(await cursor.fetchall()))
            except StopIteration as end:
                return end.value


def _decoded(rows: list[Row]) -> list[Row]:
    """From an SQL_ASCII database, psycopg gives text as bytes."""
    return [tuple(value.decode() if isinstance(value, bytes) else value for value in row) for row in rows]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (errors.UndefinedTable, errors.InvalidSchemaName):
        raise ConfigError(NOT_MIGRATED) from None
