"""The kinds of connection that a caller may pass, each behind the same two methods.

No library is imported here. Whoever holds one of its connections has imported it already.

Drivers disagree on types, so a statement takes only text, whole numbers and None, and casts them itself.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any, Protocol

from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from headrace.core.errors import ConfigError

Row = tuple[Any, ...]
Parameters = Mapping[str, str | int | None]

_PARAMETER = re.compile(r"%\((\w+)\)s")


class Driver(Protocol):
    """Runs statements in the caller's transaction, which it neither commits nor rolls back."""

    def fetch(self, statement: str, parameters: Parameters) -> list[Row]: ...

    def is_transactional(self) -> bool:
        """False if each statement would commit by itself."""


class AsyncDriver(Protocol):
    async def fetch(self, statement: str, parameters: Parameters) -> list[Row]: ...

    async def is_transactional(self) -> bool: ...


def async_driver(connection: Any) -> AsyncDriver | None:
    """None if the connection is not an async one."""
    if isinstance(connection, AsyncConnection):
        return _AsyncPsycopg(connection)
    if _is_a(connection, "asyncpg", "Connection"):
        return _Asyncpg(connection)
    if _is_a(connection, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        return _AsyncSqlAlchemy(connection())
    if _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection"):
        return _AsyncSqlAlchemy(connection)
    return None


def driver(connection: Any) -> Driver:
    if isinstance(connection, Connection):
        return _Psycopg(connection)
    if _is_a(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        return _SqlAlchemy(connection.connection())
    if _is_a(connection, "sqlalchemy.engine", "Connection"):
        return _SqlAlchemy(connection)
    if _is_a(connection, "django.utils.connection", "ConnectionProxy") or _is_a(
        connection, "django.db.backends.base.base", "BaseDatabaseWrapper"
    ):
        return _Django(connection)
    kind = type(connection)
    raise ConfigError(
        "The first argument is a SQLAlchemy session or connection, or a Django, asyncpg or psycopg 3 "
        f"connection, not {kind.__module__}.{kind.__qualname__}."
    )


def sqlstate(error: BaseException | None) -> str | None:
    """PostgreSQL's code for an error, which Django and SQLAlchemy wrap in errors of their own."""
    while error:
        if code := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return str(code)
        error = error.__cause__
    return None


class _Psycopg:
    """It has a cursor of its own, so that the connection's row and cursor factories do not apply.

    Nothing is prepared, because a pooler may give the next statement to another server connection.
    """

    def __init__(self, connection: Connection[Any]) -> None:
        self._connection = connection

    def fetch(self, statement: str, parameters: Parameters) -> list[Row]:
        with Cursor(self._connection, row_factory=tuple_row) as cursor:
            cursor.execute(statement.encode(), parameters, prepare=False)
            return cursor.fetchall() if cursor.description else []

    def is_transactional(self) -> bool:
        return _is_transactional(self._connection)


class _AsyncPsycopg:
    def __init__(self, connection: AsyncConnection[Any]) -> None:
        self._connection = connection

    async def fetch(self, statement: str, parameters: Parameters) -> list[Row]:
        async with AsyncCursor(self._connection, row_factory=tuple_row) as cursor:
            await cursor.execute(statement.encode(), parameters, prepare=False)
            return await cursor.fetchall() if cursor.description else []

    async def is_transactional(self) -> bool:
        return _is_transactional(self._connection)


class _Asyncpg:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    async def fetch(self, statement: str, parameters: Parameters) -> list[Row]:
        numbered, values = _numbered(statement, parameters)
        return [tuple(record) for record in await self._connection.fetch(numbered, *values)]

    async def is_transactional(self) -> bool:
        return bool(self._connection.is_in_transaction())


class _Django:
    def __init__(self, connection: Any) -> None:
        _require_postgres(connection.vendor)
        self._connection = connection

    def fetch(self, statement: str, parameters: Parameters) -> list[Row]:
        with self._connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall()) if cursor.description else []

    def is_transactional(self) -> bool:
        return not self._connection.get_autocommit()


class _SqlAlchemy:
    def __init__(self, connection: Any) -> None:
        _require_postgres(connection.dialect.name)
        self._connection = connection

    def fetch(self, statement: str, parameters: Parameters) -> list[Row]:
        arguments: tuple[str, object] = (statement, dict(parameters))
        if self._connection.dialect.paramstyle == "numeric_dollar":
            arguments = _numbered(statement, parameters)
        result = self._connection.exec_driver_sql(*arguments)
        return [tuple(row) for row in result] if result.returns_rows else []

    def is_transactional(self) -> bool:
        return not self._connection.connection.dbapi_connection.autocommit


class _AsyncSqlAlchemy:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    async def fetch(self, statement: str, parameters: Parameters) -> list[Row]:
        return list(await self._connection.run_sync(lambda plain: driver(plain).fetch(statement, parameters)))

    async def is_transactional(self) -> bool:
        return bool(await self._connection.run_sync(lambda plain: driver(plain).is_transactional()))


def _is_a(connection: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return isinstance(connection, tuple(getattr(loaded, name, ()) for name in classes))


def _is_transactional(connection: Connection[Any] | AsyncConnection[Any]) -> bool:
    return not connection.autocommit or connection.info.transaction_status != TransactionStatus.IDLE


def _numbered(statement: str, parameters: Parameters) -> tuple[str, Row]:
    """The statement with `$1` and so on in place of names, and the values in that order."""
    names = list(dict.fromkeys(_PARAMETER.findall(statement)))
    numbered = _PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", statement)
    return numbered, tuple(parameters[name] for name in names)


def _require_postgres(vendor: str) -> None:
    if vendor != "postgresql":
        raise ConfigError(f"Jobs are kept in PostgreSQL, and this is a connection to {vendor}.")
