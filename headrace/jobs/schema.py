"""Numbered migrations. A released one never changes: `migrations/NNNN.sql` takes version N-1 to N."""

from importlib.resources import files
from typing import Any, Final

from psycopg import Connection
from psycopg.pq import TransactionStatus

from headrace.core.errors import ConfigError
from headrace.jobs.operation import NOT_MIGRATED, Operation, Steps

VERSION = 1
_LOCK: Final = int.from_bytes(b"headrace")

# SQL_ASCII, which initdb picks where no locale is set, stores our UTF-8 as it is.
# Not to_regclass, whose cache may not know of a table that was made while we waited for the lock.
_SURVEY: Final = """SELECT current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = 'headrace_jobs' AND tablename = 'migrations')"""


def migrate(connection: Connection[Any]) -> list[int]:
    """Bring the tables up to date in one transaction, and return the versions that were applied."""
    if not isinstance(connection, Connection):
        raise ConfigError("migrate() takes a plain psycopg connection, not an async one.")
    outermost = connection.info.transaction_status == TransactionStatus.IDLE
    with connection.transaction():
        if outermost:  # a stricter level would hide what the holder of the lock did
            connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.execute(f"SELECT pg_advisory_xact_lock({_LOCK})")
        missing = list(range(stored_version(connection) + 1, VERSION + 1))
        for version in missing:
            script = files(__package__).joinpath("migrations", f"{version:04}.sql").read_bytes()
            connection.execute(script, prepare=False)
            connection.execute(f"INSERT INTO headrace_jobs.migrations (version) VALUES ({version})")
    return missing


@Operation
def stored_version(connection: object) -> Steps[int]:
    """0 before the first migration. Refuses a database that this release cannot work with."""
    [(holds_any_text, is_migrated)] = yield _SURVEY, {}
    if not holds_any_text:
        raise ConfigError("Jobs need a database with the UTF8 encoding. Create one, and set jobs.url to it.")
    if not is_migrated:
        return 0
    [(version,)] = yield "SELECT coalesce(max(version), 0) FROM headrace_jobs.migrations", {}
    if version > VERSION:
        raise ConfigError(
            f"The jobs schema is at version {version}, newer than this release knows ({VERSION}). "
            "Nothing was changed. Upgrade Headrace."
        )
    return int(version)


def require_current(version: int) -> None:
    if version == 0:
        raise ConfigError(NOT_MIGRATED)
    if version < VERSION:
        raise ConfigError(f"The jobs schema is at version {version} of {VERSION}. Run: headrace jobs migrate")
