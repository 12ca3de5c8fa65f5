"""A database effect that happens once, however often its message is delivered."""

from typing import Final
from uuid import UUID

from headrace.core.errors import ConfigError
from headrace.jobs.operation import IsTransactional, Operation, Steps
from headrace.jobs.values import key_text

_RECORD: Final = """INSERT INTO headrace_jobs.effects (effect, key) VALUES (%(effect)s, %(key)s)
    ON CONFLICT DO NOTHING RETURNING true"""


@Operation
def once(connection: object, effect: str, key: str | int | UUID | None) -> Steps[bool]:
    """Record `key` in the current transaction. False if a committed one recorded it for `effect` already.

    While another transaction holds the same key, this waits to see whether that commits. `key` may
    be given a message's id as it is, but a message that has none is refused.
    """
    if not (yield IsTransactional()):
        raise ConfigError(
            "once() needs a transaction, or a crash would keep the key and lose the effect. "
            "Call it inside one, such as connection.transaction() or Django's transaction.atomic()."
        )
    names = {"effect": key_text(effect, "An effect's name"), "key": key_text(key, "The key of once()")}
    return bool((yield _RECORD, names))
