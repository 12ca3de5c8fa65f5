"""What a dead letter says about itself, and choosing among them."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from headrace.amqp.receiving import RawMessage, raw_of
from headrace.core import headers as names
from headrace.core.message import Message

_LAST_MILLISECOND = 253_402_300_799_999  # of the year 9999


@dataclass(frozen=True)
class Letter:
    """`id` is the message id, or a digest of the body where there is none."""

    id: str
    reason: str
    error: str | None
    attempts: int
    failed_at: datetime | None
    routing_key: str
    message: Message

    @classmethod
    def read(cls, delivery: RawMessage) -> Self:
        message = Message(delivery)
        headers = message.headers
        reason, error = headers.get(names.REASON), headers.get(names.ERROR)
        millis = names.as_count(raw_of(message).header(names.FAILED_AT))
        failed_at = datetime.fromtimestamp(millis / 1000, UTC) if 0 < millis < _LAST_MILLISECOND else None
        # The broker's record is there only after a nack, which cannot carry the last error.
        if death := _last_death(headers.get("x-death")):
            reason = death.get("reason")
            error = error and f"on an earlier attempt: {error}"
            failed_at = death["time"] if isinstance(death.get("time"), datetime) else None
        return cls(
            message.id or f"sha256:{hashlib.sha256(message.body).hexdigest()[:12]}",
            str(reason or "unknown"),
            None if error is None else str(error),
            message.attempt,
            failed_at,
            message.routing_key,
            message,
        )


@dataclass(frozen=True)
class Selection:
    """Every condition that is set must hold."""

    ids: tuple[str, ...] = ()
    reason: str | None = None
    routing_key: str | None = None
    text: str | None = None
    since: float | None = None
    older_than: float | None = None

    def matches(self, letter: Letter, now: datetime) -> bool:
        age = (now - letter.failed_at).total_seconds() if letter.failed_at else None
        return (
            (not self.ids or letter.id in self.ids)
            and self.reason in (None, letter.reason)
            and self.routing_key in (None, letter.routing_key)
            and (self.since is None or (age is not None and age <= self.since))
            and (self.older_than is None or (age is not None and age > self.older_than))
            and (
                self.text is None
                or self.text in (letter.error or "")
                or self.text.encode(errors="surrogateescape") in letter.message.body
            )
        )


def _last_death(deaths: object) -> dict[str, Any]:
    """A trip through a delay queue is recorded as a death too, so the newest of the others comes first."""
    records = [death for death in deaths if isinstance(death, dict)] if isinstance(deaths, list) else []
    return min(records, key=lambda death: death.get("reason") == "expired", default={})
